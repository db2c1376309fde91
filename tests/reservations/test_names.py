import pytest

from rota.engines.local.engine import LocalEngine
from rota.engines.local.settings import Settings
from rota.model.dependencies import RunRef
from rota.model.errors import BadInput, NotFound, Refused
from rota.server.features.reservations.service import Reservations
from rota.server.runs.service import Runs
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.server.runs.submit.service import Submissions, Submit
from tests.support.rig import serving


async def reserve(rig, **options):
    request, payload, *_ = read_submission(Submission(kind="reservation", **options))
    (run,) = await rig.core[Submissions].submit(rig.me, [Submit(request, payload)])
    return RunRef(run.id)


@pytest.mark.parametrize("name", ["", "1041", "1041_3", "my box", "-x", "../x", "a" * 64, "é"])
def test_a_name_must_do_for_a_host_and_not_look_like_an_id(name):
    with pytest.raises(BadInput):
        read_submission(Submission(kind="reservation", name=name))


@pytest.mark.anyio
async def test_a_name_leads_to_a_running_reservation_or_to_why_not(tmp_path):
    async with serving(tmp_path, LocalEngine(tmp_path, Settings(simulated_cards=()))) as rig:
        reservations = rig.core[Reservations]
        box, held = await reserve(rig, name="Box", memory="100M"), await reserve(rig, name="later", hold=True)
        await rig.reach(box, "running")
        assert (await reservations.connectable(rig.me, "box")).id == box.id
        with pytest.raises(Refused, match="already have a reservation named Box"):
            await reserve(rig, name="box")
        with pytest.raises(Refused, match=r"later \(run 1001\) is pending. Held by"):
            await reservations.connectable(rig.me, str(held))
        with pytest.raises(NotFound, match="no reservation named 'other'"):
            await reservations.connectable(rig.me, "other")
        await rig.core[Runs].cancel(rig.me, box)
        await rig.reach(box, "cancelled")
        with pytest.raises(Refused, match=r"has ended. Cancelled by .*\n`rota deploy Box`"):
            await reservations.connectable(rig.me, "box")


@pytest.mark.anyio
async def test_whoever_would_enter_an_array_is_shown_a_task_that_it_has(tmp_path):
    async with serving(tmp_path, LocalEngine(tmp_path, Settings(simulated_cards=()))) as rig:
        array = await rig.submit(array="5-7", hold=True)
        with pytest.raises(Refused, match=f"as in {array}_5"):
            await rig.core[Reservations].connectable(rig.me, str(array))
