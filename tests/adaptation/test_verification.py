from seg_uncertainty.adaptation.verification import Outcome, VerifiedChange


def test_an_unclear_change_is_given_only_as_its_interval():
    miou = VerifiedChange(before=0.738, after=0.677, difference=-0.061, low=-0.191, high=0.135)
    sentence = Outcome(verified=True, verdict="unclear", basis="answers", scored=100, miou=miou).sentence()
    assert "between -0.191 and +0.135" in sentence and "0.677" not in sentence
