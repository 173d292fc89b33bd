import pytest

from tests.support import minicpm_o_talker

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def talker(platform, tiny_minicpm_o):
    return minicpm_o_talker.LoadedTalker(tiny_minicpm_o, platform)


def test_greedy_batch_matches_the_reference(talker):
    minicpm_o_talker.assert_batch_matches_the_reference(talker)


@pytest.mark.parametrize("moment", minicpm_o_talker.MOMENTS)
def test_new_turn_frees_the_old_one_once_and_drops_its_output(talker, moment):
    minicpm_o_talker.assert_new_turn_replaces_the_old(talker, moment)


def test_full_context_ends_a_session_unless_it_may_roll_over(talker):
    minicpm_o_talker.assert_rollover_is_a_policy(talker)
