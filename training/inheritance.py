"""What a run inherits from the data selection of its --prior, its --init or the checkpoint that it resumes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from checkpoint import Checkpoint
from core.devices import log_message
from core.files import InputError
from core.identity import ClipIdentity, ClipSet, DataSelection
lazy from core.lists import find_clips, read_list
lazy from media.demo import get_default_data_directory

MAX_COMPARED_FILES = 16


def is_parent_data(data_path: Path, parent: Checkpoint) -> bool:
    """Return whether `data_path` is a --data of `parent`, at the same location or moved.

    Moved data has a file with the id and the bytes of a clip that `parent` trained on or excluded.
    """
    assert parent.selection
    if data_path.resolve() in parent.selection.data:
        return True
    known_clips = parent.training_clips | parent.selection.excluded_clips
    paths = (clip.visual for clip in find_clips(data_path, "train") if clip.visual and clip.id in known_clips.names)
    return any(map(known_clips.contains_file, islice(paths, MAX_COMPARED_FILES)))


def inherit_exclusions(selection: DataSelection, parent: Checkpoint, has_same_data: bool) -> DataSelection:
    """Return `selection` with the exclusions of `parent`.

    A name such as `take1` identifies a clip only within its data, so it is inherited only if `has_same_data`. In other
    data the excluded clips are recognised by content, and by YouTube and Flickr ids.
    """
    assert parent.selection
    inherited = parent.selection
    excluded_names = list(selection.excluded_names)
    excluded_clips = selection.excluded_clips | inherited.excluded_clips
    if has_same_data:
        excluded_names += inherited.excluded_names
    else:
        excluded_clips |= ClipSet(names=frozenset(inherited.excluded_names))
    for path in inherited.exclude:  # format 2 stores only the paths of the lists, so it has no content to compare
        if path.exists():
            id_list = read_list(path)
            excluded_names += id_list.test or id_list.names
        elif path.name not in [moved_path.name for moved_path in selection.exclude]:
            raise InputError(f"{path}: no such file, and {parent.name} excluded its clips. Give it again as --exclude.")
    return replace(selection, excluded_names=tuple(excluded_names), excluded_clips=excluded_clips)


def inherit_list(selection: DataSelection, parent: Checkpoint, has_same_data: bool) -> DataSelection:
    """Return `selection` with the --list and --unmixed of `parent`, which describe its data, if `has_same_data`."""
    assert parent.selection
    list_path = selection.list_path or parent.selection.list_path
    if list_path and not selection.list_path:
        if not has_same_data:
            log_message(f"The --list of {parent.name} does not apply, since --data has other clips")
        elif list_path.exists():
            log_message(f"No --list: using that of {parent.name}, {list_path}")
        else:
            raise InputError(f"{list_path}: no such file, and {parent.name} trained on its clips. Give it as --list.")
    if not has_same_data:
        return selection
    return replace(selection, list_path=list_path, unmixed=selection.unmixed or parent.selection.unmixed)


def inherit_selection(selection: DataSelection, parent: Checkpoint | None, init: Checkpoint | None) -> DataSelection:
    """Return `selection` with the data and lists of `parent`, the prior or the resumed run, and `init`'s exclusions."""
    if not selection.data:
        if parent and parent.selection:
            log_message(f"No --data: using that of {parent.name}, {', '.join(map(str, parent.selection.data))}")
            selection = replace(selection, data=parent.selection.data)
        elif parent and not parent.demo and not Path("data").exists():
            raise InputError(f"{parent.name}: does not record its training data. Give it as --data.")
        else:
            selection = replace(selection, data=(get_default_data_directory(),))
    for ancestor in parent, init:
        if ancestor and ancestor.selection:
            has_same_data = all(is_parent_data(path, ancestor) for path in selection.data)
            selection = inherit_exclusions(selection, ancestor, has_same_data)
            if ancestor is parent:
                selection = inherit_list(selection, ancestor, has_same_data)
    return selection


def check_unrecorded_selection(requested: DataSelection, parent: Checkpoint, clips: Sequence[ClipIdentity]) -> None:
    """Raise InputError if `clips` may include test clips of `parent`, a prior that records no selection.

    That is so if `parent` did not train on all of them, and the `requested` options do not say which to use.
    """
    is_format1 = bool(parent.training_clips.stems)
    if parent.selection or not is_format1 or requested.exclude or requested.list_path:
        return
    is_known = parent.training_clips.contains_each(clips)
    if not all(is_known):
        raise InputError(
            f"{parent.name}: records no exclusions, and did not train on {is_known.count(False):,} of these clips,"
            f" such as {clips[is_known.index(False)].id}. Give its test list as --exclude, or choose with --list."
        )
