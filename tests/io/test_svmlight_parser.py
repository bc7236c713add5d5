import contextlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dasktrain.io.svmlight_parser import parse, survey

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=500)


def read(text):
    known = survey(text, 10**6)
    return None if known.problem else parse(text, known)


@repeatable
@given(
    st.lists(
        st.floats().map(repr)
        | st.builds("{:.{}e}".format, st.floats(), st.integers(0, 25))
        | st.from_regex(
            r"[-+]?([0-9]{1,25}\.?[0-9]{0,25}|\.[0-9]{1,25})([eE][-+]?[0-9]{1,4})?", fullmatch=True
        )
        | st.sampled_from(
            ["NaN", "-Infinity", "+inf", "9007199254740993", "1e23", "-0", "1e99999999999999999999"]
        ),
        min_size=1,
    )
)
def test_numbers_round_as_pythons_do(spellings):
    labels, _, _, values = read("".join(f"{text} 1:{text}\n" for text in spellings).encode())
    for found in (labels, values):
        assert list(map(repr, found.tolist())) == [repr(float(text)) for text in spellings]


def plain_twin(text):
    rows = []
    for line in text.splitlines():
        if tokens := line.partition("#")[0].split():
            pairs = [token.split(":") for token in tokens[1:]]
            if pairs and pairs[0][0] == "qid" and len(pairs[0]) == 2 and pairs[0][1].isdigit():
                del pairs[0]
            indices = [int(index) if index.isdigit() else -1 for index, _ in pairs]
            if indices != sorted(set(indices)) or not all(0 <= i < 2**31 - 1 for i in indices):
                raise ValueError
            rows.append((float(tokens[0]), indices, [float(value) for _, value in pairs]))
    return rows


@repeatable
@given(
    st.lists(
        st.sampled_from(
            [*"0127 \t\n\r:#.e-+,", "qid:", " 3:1", " 9:", "\n1 ", "inf", "99999999999"]
        )
    )
)
def test_any_text_is_read_or_refused_as_a_plain_parser_would(tokens):
    text, expected = "".join(tokens), None
    with contextlib.suppress(ValueError):
        expected = plain_twin(text)
    found = read(text.encode())
    if found is not None:
        labels, indptr, indices, values = found
        spans = map(slice, indptr[:-1], indptr[1:])
        found = [
            (y, indices[s].tolist(), values[s].tolist()) for y, s in zip(labels, spans, strict=True)
        ]
    assert found == expected


@repeatable
@given(st.binary(), st.binary())
def test_text_that_changed_since_its_survey_is_noticed(before, after):
    known = survey(b"1 2:3\n" + before, 10**6)
    parsed = parse(b"1 2:3 4:5\n" + after, known)
    assert parsed is None or np.array_equal(parsed[2][:2], [2, 4])
