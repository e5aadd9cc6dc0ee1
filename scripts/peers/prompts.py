"""The prompts of a run, as the token ids that every engine is given."""

from collections import Counter

from selfspec.errors import SelfspecError
from selfspec.prompt_file import Entry, read_prompts
from selfspec.text.prompts import RAW, PromptFormat


def encode(form: PromptFormat, entries: list[Entry], index: int, context: int | None) -> list[int]:
    """With `context`, the file's other prompts go before this one, in the same turn."""
    entry = entries[index]
    try:
        ids = form.encode(entry.prompt)
        if not context or len(ids) >= context:
            return ids
        text, *others = (form.render(x.prompt, RAW) for x in entries[index:] + entries[:index])
        filler, missing = form.tokenize("\n\n".join(others)), context - len(ids)
        if len(filler) < missing:
            raise SelfspecError(f"the other prompts are too short to make up {context} tokens")
        return form.encode(f"{form.tokenizer.decode(filler[:missing])}\n\n{text}")
    except SelfspecError as error:
        raise SelfspecError(entry.placed(error)) from error


def selection(form: PromptFormat, file: str, limit: int, longest: int) -> list[list[int]]:
    """Up to `limit` varied prompts of at most `longest` tokens."""
    entries = read_prompts(file)
    encoded = (encode(form, entries, index, None) for index in varied(entries))
    if found := [ids for ids in encoded if len(ids) <= longest][:limit]:
        return found
    raise SelfspecError(f"no prompt has {longest} tokens or fewer")


def varied(entries: list[Entry]) -> list[int]:
    """Indices, with one of each task before a second of any."""
    seen, ranks = Counter[str](), []
    for entry in entries:
        ranks.append(seen[entry.task])
        seen[entry.task] += 1
    return sorted(range(len(entries)), key=ranks.__getitem__)
