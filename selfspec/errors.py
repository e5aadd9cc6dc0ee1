"""The one exception that means "the input is at fault"."""


class SelfspecError(ValueError):
    """Bad input. The message names the cause and is fit to show to a user."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
