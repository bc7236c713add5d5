"""Saved models and checkpoints: damage the bytes, or the contents of a sound zip file, then use it.

A use may be refused with a ValueError. An index out of bounds is an IndexError, so it is a fault.
"""

import functools
import io
import json
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import dasktrain as dt
from tests.fuzz import specimens
from tests.fuzz.inputs import edits, unless_refused, with_edits, written
from tests.helpers import Stop, at_round, stop

_DELETE = "delete"
_VALUES = [
    *(None, True, -1, 0, 1, 2, 3, 255, 10**6, 2**31, 2**63, 10**400, 0.5, -1e308, float("nan")),
    *(float("inf"), "", "x", "text", "\ud800", "Ridge", "SGDClassifier", "classes_", "_columns"),
    *([], [0], [[]], ["kind"], {"dict": []}, {"dict": [[0, 1]]}, {"tuple": []}, {"tuple": [9, 1]}),
    *({"objects": []}, {"objects": ["b", 1]}, {"objects": ["a", "b", "c"]}, {"x": 1}),
    *({"array": number} for number in (0, 1, 2, 3, -1, 99)),
    *[_DELETE] * 6,
]
_DTYPES = [
    "<f4",
    "<f8",
    ">f8",
    "<f2",
    "<i4",
    "<i8",
    "<u8",
    "u1",
    "?",
    "<c16",
    "<U2",
    "S2",
    "<M8[s]",
]
_NUMBERS = [0, 1, -1, 2, 7, 1000, 2**31 - 1, -(2**31), 2**62, np.nan, np.inf, -1e308]


def _with_element(array, place, number):
    array = array.copy()
    names = array.dtype.names
    part = array[names[place % len(names)]] if names else array
    part.flat[place // 16 % part.size] = np.array(_NUMBERS[number % len(_NUMBERS)]).astype(
        part.dtype
    )
    return array


_RESHAPINGS = [
    lambda array, *_: array[:-1],
    lambda array, *_: array[..., :-1],
    lambda array, *_: array[:0],
    lambda array, *_: array[..., :0],
    lambda array, *_: array[0],
    lambda array, *_: array[None],
    lambda array, *_: array[::-1],
    lambda array, *_: array.T,
    lambda array, *_: np.concatenate([array, array]),
    lambda array, *_: np.zeros_like(array),
    lambda array, *_: np.empty((10**12, 0), array.dtype),
    lambda array, _, number: array.view(_DTYPES[number % len(_DTYPES)]),
    *[lambda array, _, number: array.astype(_DTYPES[number % len(_DTYPES)])] * 3,
    *[_with_element] * 8,
]


def _slots(value):
    """Yield each container in some JSON, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])


def _edit_manifest(members, place, number, _):
    manifest = json.loads(members["manifest.json"])
    slots = list(_slots(manifest))
    # Most of the text is parameters, the report and the names of things, where edits do least.
    fitted = [s for at, key in slots if key == 0 and at[0] == "fitted" for s in _slots(at[1:])]
    values = [(at, key) for at, key in fitted if key != 0 or not isinstance(at[0], str)]
    slots = values if values and place % 3 else slots
    container, key = slots[place // 3 % len(slots)]
    if (value := _VALUES[number % len(_VALUES)]) is _DELETE:
        del container[key]
    else:
        container[key] = value
    members["manifest.json"] = json.dumps(manifest)


def _edit_array(members, place, number, which):
    if names := [name for name in members if name.endswith(".npy")]:
        name, buffer = names[which % len(names)], io.BytesIO()
        with suppress(ValueError, TypeError, IndexError, RuntimeError):  # it may not apply
            array = np.load(io.BytesIO(members[name]))
            if array.size:
                array = _RESHAPINGS[which // 32 % len(_RESHAPINGS)](array, place, number)
                np.lib.format.write_array(buffer, np.asarray(array), (2, 0))
                members[name] = buffer.getvalue()


def edited(data, seed):
    """Return a sound zip file, in which up to three values or arrays are other than they were."""
    with zipfile.ZipFile(io.BytesIO(data)) as source:
        members = {name: source.read(name) for name in source.namelist()}
    rng = np.random.default_rng(seed)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        rng.choice([_edit_manifest, _edit_array])(members, *rng.integers(2**30, size=3).tolist())
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as target:
        target.comment = source.comment
        for name, content in members.items():
            target.writestr(name, content)
    return buffer.getvalue()


@functools.cache
def _saved(name):
    with tempfile.TemporaryDirectory() as folder:
        dt.save(specimens.fitted(name), path := Path(folder, "model"))
        return path.read_bytes()


def _resume(name, folder, **options):
    model = specimens.unfitted(name).set_params(checkpoint_dir=folder)
    return model.fit(*specimens.RECIPES[name][1:], **options)


@functools.cache
def _checkpoint(name):
    with tempfile.TemporaryDirectory() as folder:
        with suppress(Stop):
            _resume(name, folder, callback=at_round(1, stop))
        (path,) = Path(folder).iterdir()
        return path.name, path.read_bytes()


def _use(model, name):
    for step in [step for _, step in getattr(model, "steps", ())] or [model]:
        with suppress(ValueError):
            if hasattr(step, "report_"):
                assert repr(step.report_)
                assert step.report_.to_json()
    for method, args, options in specimens.uses(name):
        with suppress(ValueError):
            if hasattr(model, method):
                getattr(model, method)(*args, **options)


def _damage(data, how):
    return edited(data, how) if isinstance(how, int) else with_edits(data, how)


def model(name, how, folder):
    if (loaded := unless_refused(dt.load, written(folder, _damage(_saved(name), how)))) is None:
        return "refused"
    _use(loaded, name)
    return "used"


def checkpoint(name, how, folder):
    """A checkpoint is resumed from or passed over. Either way, the model is the usual one."""
    file, data = _checkpoint(name)
    written(folder, _damage(data, how), file)
    found, expected = _resume(name, folder), specimens.fitted(name)
    method, args, _ = specimens.uses(name)[0]
    np.testing.assert_allclose(*(getattr(m, method)(*args) for m in (found, expected)), atol=1e-5)
    return "resumed" if found.report_.resumed_from else "passed over"


_RESUMABLE = [
    "ALS",
    "BoostedTreesRegressor",
    "GloVe",
    "PoissonRegressor",
    "SGDRegressor",
    "Word2Vec",
]
_SUBJECTS = [("model", name) for name in specimens.RECIPES] * 6
_SUBJECTS += [("checkpoint", name) for name in _RESUMABLE]
_SEED = st.integers(0, 2**32)
CASES = st.tuples(_SEED, st.sampled_from([_SEED] * 7 + [edits()]).flatmap(lambda how: how))


def check(case, folder):
    """Hypothesis would dwell on a few classes and places, so it only draws the seeds for them."""
    seed, how = case
    kind, name = _SUBJECTS[np.random.default_rng(seed).integers(len(_SUBJECTS))]
    how = how + (seed << 32) if isinstance(how, int) else how
    return f"{kind} {(model if kind == 'model' else checkpoint)(name, how, folder)}"
