"""Notices a server that drops the part of a prompt that its context cannot hold."""

_SMALLEST_CONTEXT = 1000  # A lower count is made up.
_MOST_CHARACTERS_IN_A_TOKEN = 6


class TruncationDetector:
    """Only the server's count of tokens shows a cut. Some servers make that count up, so it is a sign and no proof."""

    def __init__(self) -> None:
        self._length_by_count: dict[int, int] = {}

    def seems_cut(self, prompt: str, counted: int) -> bool:
        """Whether the count is too low for the prompt, or stays at the size of a context for prompts that differ."""
        if counted < _SMALLEST_CONTEXT:
            return False
        length = len(" ".join(prompt.split()))
        if length > _MOST_CHARACTERS_IN_A_TOKEN * counted:
            return True
        is_a_context_size = abs(counted - 1024 * round(counted / 1024)) <= 8
        return is_a_context_size and abs(self._length_by_count.setdefault(counted, length) - length) > length / 10
