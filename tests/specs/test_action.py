import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.errors import InvalidInput
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.settings import FleetSettings

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(["6GiB", "auto", "1m"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("model", [ActionSpec, FleetSettings])
@given(data=st.data())
def test_any_input_is_refused_clearly_or_reads_back_the_same(model, data):
    fields = data.draw(st.dictionaries(st.sampled_from(list(model.model_fields)), JSON, max_size=2))
    try:
        spec = model.parse(fields)
    except InvalidInput as error:
        assert str(error).encode()
    else:
        assert model.parse(spec.dump()) == spec


def test_fields_are_read_as_people_type_them():
    spec = ActionSpec.parse(
        {
            "Command": ["sleep", 5],
            "gpu-memory": "6 GB",
            "env": ["A=b=c"],
            "gpu_model": "A10G | L4",
            "name": None,
        }
    )
    assert spec.dump() == {
        "command": ["sleep", "5"],
        "gpu_memory": "6GiB",
        "env": {"A": "b=c"},
        "gpu_model": ["A10G", "L4"],
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gpu_memroy": "1g"}, "gpu_memroy: unknown field; did you mean 'gpu_memory'"),
        ({"gpus": 0.5}, "gpus: .*for part of a card use gpu_memory"),
        ({"split": True}, "split spreads a gpu_memory size"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "is set by the fleet"),
        ({"id": "../x"}, "id: '../x' must be"),
        ({"command": ["a\0"]}, "command: .*NUL"),
        ({"command": "x" * 300_000}, "over 256 KiB"),
    ],
)
def test_a_bad_field_is_named_with_its_fix(fields, message):
    with pytest.raises(InvalidInput, match=message):
        ActionSpec.parse(fields)


def test_a_name_may_hold_the_joiners_of_emoji_and_persian_but_no_other_unseen_character():
    for name in ("👩\u200d💻", "می\u200cرود"):
        assert ActionSpec.parse({"name": name}).name == name
    for name in ("\u200d", "a\u202eb"):
        with pytest.raises(InvalidInput, match="printable"):
            ActionSpec.parse({"name": name})


@pytest.mark.parametrize("field", ["after", "ports", "volumes", "gpu_model", "requirements", "env_file"])
def test_a_list_is_checked_no_further_than_its_first_wrong_item(field):
    with pytest.raises(InvalidInput) as refusal:
        ActionSpec.parse({"command": "true", field: [[]] * 50_000})

    assert [path for path, _ in refusal.value.problems] == [(field, 0)]
