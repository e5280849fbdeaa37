import pytest

from picklegate.core.danger import known_danger
from picklegate.core.names import LOAD_FROM_BYTES as LOAD
from picklegate.core.names import canonical, is_listable
from picklegate.core.policy import catalog


@pytest.mark.parametrize("preset", catalog.names())
def test_presets_hold_only_exact_and_harmless_names(preset):
    assert {name for name in catalog.preset(preset).globals if known_danger(name)} <= {
        LOAD
    }  # judged by its use
    assert all(
        is_listable(name) and canonical(name) == name for name in catalog.preset(preset).globals
    )
