"""The one exception that means "the input is at fault"."""


class SelfspecError(ValueError):
    """Bad input. The message names the cause and is fit to show to a user."""


class PromptTooLong(SelfspecError):
    """A client of the server may want to know, to drop old messages and try again."""


def first_line(error: BaseException | str) -> str:
    """Another library's error, cut down to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def counted(number: int, noun: str, plural: str = "") -> str:
    """As in "1 line" and "2 lines"."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
