import pytest
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.requirements import Requirement


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("miou>=0.5", ("miou", ">=", 0.5)),
        (" mIoU\xa0≥ 57 % ", ("miou", ">=", 0.57)),
        ("'Mean Dice > = .5'", ("mean_dice", ">=", 0.5)),
        ("pixel-accuracy＞9E-1", ("pixel_accuracy", ">", 0.9)),
        ("ECE ≤ 0.5%", ("ece", "<=", 0.005)),
        ("nll<3", ("nll", "<", 3)),
    ],
)
def test_it_is_read_as_users_type_it(text, meant):
    assert Requirement.parse(text) == Requirement(*meant) == Requirement.parse(str(Requirement(*meant)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("miou", "in quotes"),  # what a shell leaves of miou>=0.5
        ("miou=0.5", ">= or <="),
        ("miou=>0.5", ">= or <="),
        ("miou>=0.5,ece<0.1", "one figure"),
        ("miou>=0,5", "decimal comma; write a point, as in 0.5"),
        ("miou>=50,5 %", "decimal comma"),
        ("miou>=50", "0 to 1; write 0.5 or 50%"),
        ("miou>=-1", "outside the range"),
        ("miou>=nan", "a number"),
        ("miou>=0 5", "a number"),
        ("dice>=0.5", "mean_dice, pixel_accuracy, foreground_dice"),
    ],
)
def test_what_is_wrong_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        Requirement.parse(text)


@given(st.sampled_from(["", "miou", "miou>=", "nll<1"]), st.text("0123456789٣.,e%<>=≥ -_", max_size=8))
def test_any_text_is_a_finite_bound_or_one_line(start, rest):
    try:
        assert 0 <= Requirement.parse(start + rest).bound < float("inf")
    except InputError as error:
        assert str(error).startswith("--require")
