from tests.private_imports import private_imports


def test_only_our_own_private_names_are_found():
    code = "from seg_uncertainty.core import (\n a,\n _b as c, __version__)\nfrom os import _exit\n"
    code += "def later():\n    from .d import _e\n"
    assert list(private_imports(code)) == [(1, "_b"), (6, "_e")]
