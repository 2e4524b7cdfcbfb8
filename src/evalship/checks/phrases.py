"""Finding a phrase in a reply as whole words and whole numbers, and the `contains` check."""

import re
from collections import deque
from typing import Any
from unicodedata import category

from evalship.checks.amounts import SIGN, ungrouped, without_latex
from evalship.checks.text import (
    UNSPACED,
    compiled,
    fold,
    unemphasised,
    unify_characters,
    with_unescaped,
)
from evalship.checks.values import Test, as_texts, join_first, preview
from evalship.core.jsontext import as_text
from evalship.core.transcript import Transcript

_NEARBY = 32  # How many characters beside a phrase can change its meaning.
# Korean has spaces, but joins its particles to the word before them.
_NO_WORD_EDGES = rf"[{UNSPACED}\uac00-\ud7af]"
_NEGATING_PREFIX = (
    r"(?: \b (?:non|un|anti)- | \b (?:non?|not)_ | \b non[ ] | [不未没沒无無] | (?<!南)非 ) \Z"
)
# A negation, and the filler words that may follow it, as in "not really a".
_NOT = r"""
    (?i: (?: \b (?: (?:can)?not | never | neither | nor | no[ ]longer ) | n't ) [ -]
         (?: (?: an? | the | be | been | to | in | very | really | quite | considered | option
               | think | believe | say | that | it's | (?:it|this)[ ]is ) [ ] ){0,4}
       | [不别別勿] (?: [是要能会會应應该該可] ){0,2} )
"""
_NEGATION = rf"{_NOT} (?<![不别別勿]) \Z"
# Hebrew and Arabic join "the", "and" and "in" to the word after them.
_JOINED_PARTICLE = r"\b (?: [ובכלמשה]{1,3} | [وف]? (?: [بك]?ال | لل | [بكل] )? ) \Z"
_ENDING = r"(?: e?s | [bdglmnprt]? (?:ed|ing) | (?<=e)d | able | ly | en )"
_OTHER_MEANING = r"less | teen | ty\b | n't | -free\b"
_MORE_DIGITS = r"\d | ,\d | \.0*[1-9] | \^ | [⁰²³⁴-⁹]"

_OPTION = re.compile(r"\(?([A-Za-z])[.)]?")
# A letter that stands alone, and is not the article "a" or the pronoun "I".
_LETTER = rf"""
    (?<![^\W{UNSPACED}]) (?<![°'&\\]) (?<!\w[-.])
    (?! [aA] [ ] (?! (?:is|was|and|or|because|since|as|seems|would|with|which)\b ) [\w"$]
      | [iI] (?: ' | [ ] (?! (?:is|and|or|because|since|as|seems|with|which)\b ) \w ) )
    (?P<letter> [A-Za-z] ) (?![^\W{UNSPACED}]) (?![-.'&]\w | [+\#(] | (?<=[a-z])[ ]=)
"""
_ANSWER_IS = r"""
    (?i: ☐ | <answer> | (?<!incorrect[ ]) (?<!wrong[ ])
         \b (?:answer|(?:correct|best|right|final)[ ](?:option|choice|one|letter|statement)) \b
         (?: [^.:\n]{0,60}? \b (?:is|(?:would|should|must|will)[ ]be) \b | "? \s* [:=-] )
       | 答案[是为為]? | 正解は | 答えは )
"""
_PICK = r"(?i: \b (?:choose|pick|select|go[ ]with) \b | 选择? )"
_FILLER = r"""
    (?: [\s:"'(\[$]{0,8} (?i: option | choice | letter | therefore,? | thus | likely ) ){0,3}
    [\s:"'(\[$]{0,8}
"""
_DENIED = rf"""
    ({_NOT}) (?: {_PICK} | (?i: answer [ ] is ) ) {_FILLER} (?: yes | no | [A-Za-z] ) (?![A-Za-z])
"""
_CHOICE = rf"""
    {_LETTER} (?P<more> \)? (?: ,?[ ](?:or|and)[ ] | ,[ ]? | / ) \(? [A-J] (?! [\w'] | [ ]\w ) )?
"""
_RULED_OUT = r"\)? [ ] is [ ] (?: not | incorrect | wrong )"
_RULED_IN = r"\)? [ ] is [ ] (?: correct | right | the [ ] (?:correct|right|best|answer) )"
# "No" before a noun, as in "no idea", answers nothing.
_NO_AS_ANSWER = r"""
    \b no \b (?! -\w )
    (?! [ ] (?! (?:i|it|he|she|we|you|they|the|this|that|there|because|since|as|but)\b ) \w )
"""
_YES_OR_NO = rf"(?P<word> yes \b | {_NO_AS_ANSWER} )"
_SENTENCE_START = r"(?: ^ | [.!?] [ ] )"


def contains(
    argument: Any,
    exact: bool = False,
    substring: bool = False,
    is_answer: bool = False,
    may_be_empty: bool = False,
) -> Test:
    """`is_answer`: it is the case's `expect`, so a list means any of its items."""
    phrases = [phrase.strip() for phrase in as_texts(argument, may_be_empty=may_be_empty)]
    is_choice = is_answer or len(phrases) == 1

    def holds(text: str, phrase: str, folded: dict[tuple[bool, bool], list[str]]) -> bool:
        if substring:
            return phrase in text if exact else fold(phrase) in fold(text)
        if exact:
            return find_phrase(text, phrase, in_words=not is_answer, is_answer=is_answer) >= 0
        if is_choice and (option := _OPTION.fullmatch(unify_characters(phrase))):
            return _chosen_letter(text, option[1]) == option[1].upper()
        wanted = fold(phrase)
        has_digits = bool(re.search(r"\d", wanted))
        form = has_digits, not set(wanted).isdisjoint("*_`<\\")
        if form not in folded:
            folded[form] = [_searchable(reading, *form) for reading in with_unescaped(text)]
        if is_choice and wanted in ("yes", "no") and not _may_say(folded[form][-1], wanted):
            return False
        wanted = ungrouped(wanted) if has_digits else wanted
        return any(find_phrase(it, wanted, is_answer=is_answer) >= 0 for it in folded[form])

    def test(value: Any, _: Transcript) -> str | None:
        text = as_text(value)
        folded: dict[tuple[bool, bool], list[str]] = {}
        absent = [phrase for phrase in phrases if not holds(text, phrase, folded)]
        if not absent or (is_answer and len(absent) < len(phrases)):
            return None
        names = join_first([preview(phrase) for phrase in absent], between=" or ")
        if is_choice and not (substring or exact) and (option := _OPTION.fullmatch(absent[0])):
            chosen = _chosen_letter(text, option[1])
            return (
                f"expected option {names}, got {preview(chosen) if chosen else 'no single option'}"
            )
        is_inside = not exact and absent[0].lower() in text.lower()
        return f"does not contain {names}{', except as a part of something else' * is_inside}"

    return test


def _searchable(text: str, has_digits: bool, has_marks: bool) -> str:
    """A reply prepared for the search. Markup is removed, unless the phrase has some too."""
    text = fold(text if has_marks else unemphasised(without_latex(text) if has_digits else text))
    return ungrouped(text) if has_digits else text


def find_phrase(
    text: str, phrase: str, start: int = 0, *, in_words: bool = False, is_answer: bool = False
) -> int:
    """Like `str.find`, but 8 is not in 128, and unless `in_words`, "correct" not in "incorrect"."""
    while phrase and (start := text.find(phrase, start)) >= 0:
        end = start + len(phrase)
        before, after = text[max(start - _NEARBY, 0) : start], text[end : end + _NEARBY]
        if _is_whole_number(before, phrase, after) and (
            in_words
            or (_starts_word(before, phrase, is_answer) and _ends_word(phrase, after, is_answer))
        ):
            return start
        start += 1 + len(phrase) // 16  # A long phrase that overlaps itself stays linear.
    return -1


def _is_whole_number(before: str, phrase: str, after: str) -> bool:
    if phrase[-1].isdecimal() and compiled(_MORE_DIGITS).match(after):
        return False
    digits = phrase.lstrip("$€£¥₹")
    if not digits[:1].isdecimal():
        return True
    # The year in 5/2021 is a number of its own, and the 8 in 1/8 is not.
    joins = r"\d[.,^]?\Z | (?<![\w.])\.\Z" + (r"| \d/\Z" if len(phrase) < 4 else "")
    return not (
        (digits == phrase and compiled(joins).search(before)) or compiled(SIGN).search(before)
    )


def _is_letter(character: str) -> bool:
    """Whether it is part of a word, in a script whose words have edges."""
    if character.isascii():
        return character.isalpha()
    return category(character)[0] in "LM" and not compiled(_NO_WORD_EDGES).match(character)


def _starts_word(before: str, phrase: str, is_answer: bool) -> bool:
    """Whether the phrase starts a word here, and is not negated."""
    if not before:
        return True
    if _is_letter(phrase[0]) and _is_letter(before[-1]):
        return len(phrase) > 2 and not phrase.isascii() and _has_particle(before)
    if is_answer and compiled(_NEGATION).search(before):
        return False
    return not (phrase[0].isalpha() and compiled(_NEGATING_PREFIX).search(before))


def _has_particle(before: str) -> bool:
    found = compiled(_JOINED_PARTICLE).search(before)
    return bool(found and found[0])


def _ends_word(phrase: str, after: str, is_answer: bool) -> bool:
    """Whether the phrase ends a word here.

    An `expect` may be followed by an English ending such as -ed. A word of four letters or more
    that is written in the check itself may be followed by any letters.
    """
    if not _is_letter(phrase[-1]):
        return True
    if compiled(_OTHER_MEANING).match(after) or after.startswith("'t"):
        return False
    if not _is_letter(after[:1]):
        return True
    word = phrase.rpartition(" ")[2]
    if len(word) > 3 and not (is_answer and word.isascii()):
        return True
    rest = compiled(rf"{_ENDING} \b").match(word[-1] + after, 1)
    return len(word) > 2 and bool(rest)


def _stated(text: str, answer: str, *leads: str) -> re.Match[str] | None:
    """A reply's last statement of an answer. "The answer is" outranks a verb such as "pick"."""
    for lead in (_ANSWER_IS, _PICK, *leads):
        for found in deque(compiled(f"{lead} {_FILLER} {answer}").finditer(text), maxlen=1):
            return found
    return None


def _may_say(text: str, word: str) -> bool:
    """Whether a reply gives "yes" or "no" as its answer, and does not only use the word."""
    text = compiled(_DENIED).sub(r"\1;", text)
    if stated := _stated(text, _YES_OR_NO, _SENTENCE_START):
        return stated["word"] == word
    return any(found[0] == word for found in compiled(_YES_OR_NO).finditer(text))


def _chosen_letter(text: str, wanted: str) -> str | None:
    """The multiple-choice option that a reply picks, though it may discuss them all."""
    text = unemphasised(
        unify_characters(with_unescaped(text)[-1] if text.startswith("{") else text)
    )
    text = without_latex(text.replace("\\boxed{", "\\boxed{☐"))
    text = compiled(_DENIED).sub(r"\1;", text)
    if stated := _stated(text, _CHOICE):
        return None if stated["more"] else stated["letter"].upper()
    named, labels, picked = set(), set(), set()
    for found in compiled(_LETTER).finditer(text):
        letter, (start, end) = found["letter"], found.span()
        before = text[max(start - _NEARBY, 0) : start].removesuffix("(")
        if compiled(_NEGATION).search(before) or compiled(_RULED_OUT).match(text, end):
            continue
        is_label = before[-1:] in ("", "\n") and text[end : end + 1] in ".):\n"
        if is_label or letter == wanted or "A" <= letter <= "J":
            named.add(letter.upper())
            if is_label:
                labels.add((letter.upper(), start < 3))
            if compiled(_RULED_IN).match(text, end):
                picked.add(letter.upper())
    opening = {letter for letter, is_first in labels if is_first and len(labels) == 1}
    chosen = picked or opening or named
    return chosen.pop() if len(chosen) == 1 else None
