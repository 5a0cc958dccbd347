"""Removing the test clips that lists and manifests name from the clips to train on."""

from collections.abc import Sequence

from core.clips import Clip
from core.discovery import find_child, read_manifest
from core.identity import DataSelection
from core.lists import ClipIndex, read_list


def remove_test_clips(
    clips: list[Clip], selection: DataSelection, evaluation_clips: Sequence[Clip] = ()
) -> tuple[list[Clip], list[Clip], list[str]]:
    """Return the remaining `clips`, the test clips and the excluded names.

    A test clip is one of `evaluation_clips`, is marked as test, or is named by test.csv or an --exclude list. Clips
    that share its YouTube id or recording are removed with it.
    """
    test_clips = [*evaluation_clips, *(clip for clip in clips if clip.is_test)]
    id_lists = [(read_list(path, clips), True) for path in selection.exclude]
    for data_path in selection.data:
        test_csv = find_child(data_path if data_path.is_dir() else data_path.parent, "test.csv")
        if test_csv and not test_csv.samefile(data_path):
            id_lists.append((read_list(test_csv, clips), False))
    names = [clip.id for clip in test_clips]
    unchecked_lists = []
    for id_list, is_explicit in id_lists:
        manifest = read_manifest(id_list.path, verbose=False)
        listed_names = id_list.test or id_list.names  # only the test rows, if the list marks any
        if manifest:
            test_clips += [clip for clip in manifest if clip.is_test] or manifest
        elif is_explicit:
            unchecked_lists.append((id_list, listed_names))
        names += listed_names
    if not (names or unchecked_lists or selection.excluded_names):
        return clips, test_clips, []

    source = id_lists[0][0].path if id_lists else selection.data[0]
    clip_index = ClipIndex(clips, [*names, *selection.excluded_names], source)
    for id_list, listed_names in unchecked_lists:
        clip_index.source = id_list.path  # for the error messages
        id_list.check_matches(clip_index, listed_names, whole_recording=True)
    clip_index.source = source
    matcher = clip_index.matcher
    manifest_ids = {clip.id for clip in test_clips}
    # A manifest's clips are compared by content, so sharing a stem with one of them excludes nothing.
    names = [
        name
        for name in names
        if name not in manifest_ids or name in matcher.indices_by_id or matcher.get_youtube_id(name)
    ]
    excluded_indices = {index for name in names for index in clip_index.find_indices(name, whole_recording=True)}
    excluded_indices |= {index for name in selection.excluded_names for index in matcher.find_all_candidates(name)}
    named_clips = [*test_clips, *(clips[index] for index in excluded_indices)]
    test_recordings = {clip.recording for clip in named_clips if clip.recording}
    excluded_indices |= {index for index, clip in enumerate(clips) if clip.is_test or clip.recording in test_recordings}
    test_clips += [clips[index] for index in sorted(excluded_indices)]
    remaining_clips = [clip for index, clip in enumerate(clips) if index not in excluded_indices]
    return remaining_clips, test_clips, sorted({*names, *selection.excluded_names})
