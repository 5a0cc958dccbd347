"""Clip names: the YouTube id and start time in a name, and matching the names in a list to clips."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Sequence

from core.clips import YOUTUBE_ID_PATTERN
from core.files import InputError

YOUTUBE_ID_LENGTH = 11
SECONDS_PATTERN = r"_\d+(?:\.\d+)?"
# The forms in which a file or directory name contains a YouTube id. Each has one named group, which captures the id.
NAME_FORMS = re.compile(
    rf"(?P<bare>{YOUTUBE_ID_PATTERN})"
    rf"|(?P<start>{YOUTUBE_ID_PATTERN}){SECONDS_PATTERN}"  # VGGSound
    rf"|(?P<range>{YOUTUBE_ID_PATTERN})(?:{SECONDS_PATTERN}){{2,4}}"  # VGGSound's downloaders, and MUSIC's frames
    rf"|v(?P<out>{YOUTUBE_ID_PATTERN})(?:{SECONDS_PATTERN}){{2}}_out"  # VGGSound's downloaders
    rf"|Y(?P<audioset>{YOUTUBE_ID_PATTERN})(?:{SECONDS_PATTERN}){{0,2}}"  # AudioSet's downloaders
    rf"|.*\[(?P<bracketed>{YOUTUBE_ID_PATTERN})\].*"  # yt-dlp
)
# Text that a person would type. About 1% of real YouTube ids match too.
WORD_LIKE = re.compile(r"[a-z\d_-]+|[A-Z\d_-]+|[a-z]*(?:(?:[A-Z]|[_-])[a-z]{2,}[\d_-]*)+")
DISTINCT_PREFIX_LENGTH = 4  # random ids rarely share a prefix of this length, and a camera's file names do
MAX_CLIPS_PER_WORD_LIKE_ID = 10  # with more, `<id>_<start>` is a prefix and a counter, such as train_video_000001


def are_youtube_ids(words: Collection[str]) -> bool:
    """Return whether most of the distinct `words` have the form of a YouTube id and look random."""
    distinct_words = set(words)
    prefix_counts = Counter(word[:DISTINCT_PREFIX_LENGTH] for word in distinct_words)
    random_count = sum(
        prefix_counts[word[:DISTINCT_PREFIX_LENGTH]] == 1 and not WORD_LIKE.fullmatch(word)
        for word in distinct_words
        if re.fullmatch(YOUTUBE_ID_PATTERN, word)
    )
    return 2 * random_count > len(distinct_words)


def _match_form(part: str) -> tuple[str, str] | None:
    """Return the name of the form that the path component `part` has, and the candidate id in it."""
    match = NAME_FORMS.fullmatch(part)
    return (match.lastgroup, match[match.lastgroup]) if match and match.lastgroup else None


def find_youtube_ids(names: Iterable[str]) -> set[str]:
    """Return the YouTube ids in the clip ids or list entries `names`.

    File names of one form are judged together by `are_youtube_ids`, and so are all directories at one depth.
    """
    counts_by_form = defaultdict[str, Counter[str]](Counter)
    parents = set()
    for name in names:
        parent, _, file_name = name.rpartition("/")
        parents.add(parent)
        if match := _match_form(file_name):
            form, candidate = match
            counts_by_form[form][candidate] += 1
    groups: list[Collection[str]] = list(counts_by_form.values())
    start_counts = counts_by_form["start"]
    for candidate, count in list(start_counts.items()):
        if count > MAX_CLIPS_PER_WORD_LIKE_ID and WORD_LIKE.fullmatch(candidate):
            del start_counts[candidate]

    directories_by_depth = defaultdict(set)
    for parent in parents - {""}:
        for depth, directory in enumerate(parent.split("/")):
            match = _match_form(directory)
            directories_by_depth[depth].add(match[1] if match else directory)
    groups += directories_by_depth.values()
    accepted_words = (word for group in groups if are_youtube_ids(group) for word in group)
    return {word for word in accepted_words if len(word) == YOUTUBE_ID_LENGTH and not word.isdecimal()}


def parse_youtube_id(name: str, youtube_ids: Container[str] | None = None) -> str | None:
    """Return the id among `youtube_ids` that `name` has in one of NAME_FORMS. The default judges `name` by itself."""
    if youtube_ids is None:
        youtube_ids = find_youtube_ids([name])
    matches = filter(None, map(_match_form, reversed(name.split("/"))))
    return next((candidate for _, candidate in matches if candidate in youtube_ids), None)


def search_youtube_ids(name: str, youtube_ids: set[str]) -> set[str]:
    """Return those of the known `youtube_ids` that occur anywhere in `name`."""
    if not youtube_ids:
        return set()
    starts = range(len(name) - YOUTUBE_ID_LENGTH + 1)
    return youtube_ids.intersection([name[start : start + YOUTUBE_ID_LENGTH] for start in starts])


def parse_start_time(name: str, youtube_id: str) -> float | None:
    """Return the number that follows `youtube_id` in `name`: the clip's start time, in seconds or milliseconds."""
    match = re.match(r"\]?[_ -](\d+(?:\.\d+)?)", name.rpartition(youtube_id)[2])
    return float(match[1]) if match else None


def get_path_suffixes(name: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c` for the name `a/b/c`."""
    parts = name.split("/")
    return ["/".join(parts[index:]) for index in range(len(parts))]


class NameMatcher:
    """Matches the `names` of a list to clips, which are given by their `ids` and optionally their `paths`.

    A name matches the clip with that id. Failing that, it matches a clip if either is a path suffix of the other.
    Failing that, it matches the clips that contain its YouTube id. Results are indices into `ids`.
    """

    def __init__(self, ids: Sequence[str], names: Sequence[str], paths: Sequence[str] = ()) -> None:
        self.ids = ids
        self.youtube_ids = find_youtube_ids({*ids, *names})
        self.indices_by_id = defaultdict[str, list[int]](list)
        self.indices_by_suffix = defaultdict[str, list[int]](list)
        self.indices_by_youtube_id = defaultdict[str, list[int]](list)
        listed_youtube_ids = set(filter(None, map(self.get_youtube_id, names)))
        for index, (clip_id, path) in enumerate(zip(ids, paths or ids, strict=True)):
            self.indices_by_id[clip_id].append(index)
            is_suffix = f"/{path}".endswith(f"/{clip_id}")  # false if a manifest gives the clip another id
            suffixes = get_path_suffixes(path.lower())
            for suffix in suffixes if is_suffix else {*suffixes, *get_path_suffixes(clip_id.lower())}:
                self.indices_by_suffix[suffix].append(index)
            for youtube_id in search_youtube_ids(clip_id if is_suffix else f"{clip_id}/{path}", listed_youtube_ids):
                self.indices_by_youtube_id[youtube_id].append(index)

    def get_youtube_id(self, name: str) -> str | None:
        return parse_youtube_id(name, self.youtube_ids)

    def find_by_path(self, name: str) -> list[int]:
        """Return the clips that `name` matches by id or by path suffix."""
        if name in self.indices_by_id:
            return self.indices_by_id[name]
        is_case_sensitive = self.get_youtube_id(name)  # two YouTube ids may differ only in case
        indices = [] if is_case_sensitive else self.indices_by_suffix.get(name.lower(), [])
        suffixes = get_path_suffixes(name)
        return indices or next((self.indices_by_id[suffix] for suffix in suffixes if suffix in self.indices_by_id), [])

    def find_clips(self, name: str) -> list[int]:
        """Return the clip that `name` matches, or all clips of a YouTube id that has no start time.

        Raise InputError if `name` is ambiguous.
        """
        indices = self.find_by_path(name)
        youtube_id = self.get_youtube_id(name)
        if youtube_id and not indices:
            indices = self.indices_by_youtube_id.get(youtube_id, [])
            start = parse_start_time(name, youtube_id)
            if start is None:
                return indices
            clip_starts = {index: parse_start_time(self.ids[index], youtube_id) for index in indices}
            cut_clips = [index for index in indices if clip_starts[index] in (start, 1000 * start, start / 1000)]
            indices = cut_clips or [index for index in indices if clip_starts[index] is None]
        distinct_ids = list(dict.fromkeys(self.ids[index] for index in indices))
        if len(distinct_ids) > 1:
            raise InputError(
                f"'{name}' could be {distinct_ids[0]} or {distinct_ids[1]}. Give its directory, or remove one."
            )
        return indices

    def find_all_candidates(self, name: str) -> list[int]:
        """Return every clip that `name` could match, and every clip with the same YouTube id."""
        return [*self.find_by_path(name), *self.indices_by_youtube_id.get(self.get_youtube_id(name) or "", [])]

    def find_related_clips(self, name: str) -> list[int]:
        """Return every clip with the YouTube id of `name` or, if it has none, the result of `find_clips`."""
        return self.find_all_candidates(name) if self.get_youtube_id(name) else self.find_clips(name)
