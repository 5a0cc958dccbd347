"""The default protocol against the scores of the authors' scripts. These tests are skipped without ../shared/data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest


def score_duet_maps(run_cli, annotations, maps):
    np.save("maps.npy", maps)
    run_cli(
        "eval", "--benchmark", "vggsound-duet", "--annotations", annotations, "--maps", "maps.npy", "--json", "a.json"
    )
    return json.loads(Path("a.json").read_text())


def test_reference_maps_score_as_in_the_authors_scripts(run_cli, shared_data):
    expected = np.load(shared_data / "official/expected.npz")
    scores = score_duet_maps(run_cli, shared_data / "official/annotations", expected["maps"])["model"]
    for metric in "cap", "piap", "auc", "ciou@0.1", "ciou@0.3", "ciou@0.5":
        assert scores[metric] == pytest.approx(expected[metric], abs=1e-3), metric


def test_released_priors_score_as_in_the_authors_scripts(run_cli, shared_data):
    priors = np.load(shared_data / "official/test_priors.npz")
    shutil.copy(shared_data / "annotations/vggss.json", "vggss.json")
    Path("pairs.csv").write_text("".join(f"{pair.replace('+', ',class,')},class\n" for pair in priors["ids"]))
    result = score_duet_maps(run_cli, "pairs.csv", priors["maps"])
    assert result["scenes"]["scored"] == 3958
    expected = {
        "model": {"cap": 54.80, "piap": 60.69, "ciou@0.3": 25.28, "auc": 19.36},
        "centre": {"cap": 60.88, "ciou@0.3": 59.51, "auc": 33.04},
    }
    for row, scores in expected.items():
        assert {metric: result[row][metric] for metric in scores} == pytest.approx(scores, abs=0.05)
