"""The periods of the admin's charts."""

import pytest

from gpu_spawner.admin.history import bars_of, period_of
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.usage.queries import Store
from tests.support.records import at, record

NOW = at(24 + 14.5) + 1  # Tuesday 3 March 2026, 14:30:01


@pytest.mark.parametrize(
    ("name", "since", "until", "days", "first_bar"),
    [
        ("24h", "2026-03-02T14:31Z", "2026-03-03T14:31Z", 1, "Mon 02 Mar 14:31"),
        ("7d", "2026-02-24T14:31Z", "2026-03-03T14:31Z", 7, "Tue 24 Feb 14:31"),
        ("52w", "2025-03-04T14:31Z", "2026-03-03T14:31Z", 364, "Tue 04 Mar 14:31"),
        ("last-week", "2026-02-23T00:00Z", "2026-03-02T00:00Z", 7, "Mon 23 Feb 00:00"),
        ("last-month", "2026-02-01T00:00Z", "2026-03-01T00:00Z", 28, "Sun 01 Feb 2026"),
        ("2024-01-01..2025-12-31", "2024-01-01T00:00Z", "2026-01-01T00:00Z", 731, "Mon 01 Jan 2024"),
    ],
)
def test_the_bars_cover_exactly_the_period(tmp_path, name, since, until, days, first_bar):
    store, period = Store(str(tmp_path / "ledger.sqlite")), period_of(name, NOW)
    store.write([record("ada", -30_000, 1000)])
    bars = bars_of(store, period)
    assert (period.query, bars[0].start) == ({"since": since, "until": until}, first_bar)
    assert sum(bar.hours.held for bar in bars) == pytest.approx(2 * 24 * days)
    assert bars[1].hours.held == pytest.approx(2 * period.scale.bar_seconds / 3600)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("soon", "period must be 24h"),
        ("2026-03-01..", "must both be dates"),
        ("2026-03-02..2026-03-01", "later than"),
        ("2026-03-01..9999-12-31", "years 2000 to 2999"),
        ("2001-01-01..2026-03-01", "at most 10 years"),
    ],
)
def test_a_bad_period_is_explained(text, words):
    with pytest.raises(InputError, match=words):
        period_of(text, NOW)
