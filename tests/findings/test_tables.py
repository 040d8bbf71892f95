import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.findings.order import Ranking
from seg_uncertainty.results.csv_files import write_csv
from tests.results.folders import rows


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "\r1", "'quoted", "＝1"])
def test_text_that_a_spreadsheet_would_run_gets_an_apostrophe(tmp_path, text):
    write_csv(tmp_path / "t.csv", ["name", "score"], [{"name": text, "score": -1.5}])
    assert rows(tmp_path / "t.csv") == [{"name": "'" + text, "score": "-1.5"}]


@pytest.mark.parametrize("text", ["0001", "a;=1", 'a,"b"', "two\nlines", "道路"])
def test_other_text_is_kept_in_one_quoted_cell(tmp_path, text):
    write_csv(tmp_path / "t.csv", ["name"], [{"name": text}])
    assert rows(tmp_path / "t.csv") == [{"name": text}]
    assert (tmp_path / "t.csv").read_bytes().startswith(b'name\r\n"')


@given(st.lists(st.none() | st.integers(0, 5)))
def test_ranking_is_a_stable_sort_with_missing_scores_last(scores):
    ranking = Ranking(io.BytesIO())
    for number, score in enumerate(scores):
        ranking.add({"number": number}, score)
    order = sorted(range(len(scores)), key=lambda n: 1 if scores[n] is None else -scores[n])
    assert list(ranking) == [{"rank": rank + 1, "number": number} for rank, number in enumerate(order)]
