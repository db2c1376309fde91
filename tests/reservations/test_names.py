import pytest

from rota.engines.local.engine import LocalEngine
from rota.engines.local.settings import Settings
from rota.model.errors import BadInput, NotFound, Refused
from rota.model.requests import RunRef
from rota.server.features.reservations.service import Reservations
from rota.server.runs.service import Runs
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.server.runs.submit.service import Submissions, Submit
from tests.support.in_process import serving


async def reserve(server, **options):
    request, payload, *_ = read_submission(Submission(kind="reservation", **options))
    (run,) = await server.core[Submissions].submit(server.me, [Submit(request, payload)])
    return RunRef(run.id)


@pytest.mark.parametrize("name", ["", "1041", "1041_3", "my box", "-x", "../x", "a" * 64, "é"])
def test_a_name_must_do_for_a_host_and_not_look_like_an_id(name):
    with pytest.raises(BadInput):
        read_submission(Submission(kind="reservation", name=name))


@pytest.mark.anyio
async def test_a_name_leads_to_a_running_reservation_or_to_why_not(tmp_path):
    async with serving(tmp_path, LocalEngine(tmp_path, Settings(simulated_cards=()))) as server:
        reservations = server.core[Reservations]
        box, held = await reserve(server, name="Box", memory="100M"), await reserve(server, name="later", hold=True)
        await server.reach(box, "running")
        assert (await reservations.connectable(server.me, "box")).id == box.id
        with pytest.raises(Refused, match="already have a reservation named Box"):
            await reserve(server, name="box")
        with pytest.raises(Refused, match=r"later \(run 1001\) is pending. Held by"):
            await reservations.connectable(server.me, str(held))
        with pytest.raises(NotFound, match="no reservation named 'other'"):
            await reservations.connectable(server.me, "other")
        await server.core[Runs].cancel(server.me, box)
        await server.reach(box, "cancelled")
        with pytest.raises(Refused, match=r"has ended. Cancelled by .*\n`rota deploy Box`"):
            await reservations.connectable(server.me, "box")


@pytest.mark.anyio
async def test_whoever_would_enter_an_array_is_shown_a_task_that_it_has(tmp_path):
    async with serving(tmp_path, LocalEngine(tmp_path, Settings(simulated_cards=()))) as server:
        array = await server.submit(array="5-7", hold=True)
        with pytest.raises(Refused, match=f"as in {array}_5"):
            await server.core[Reservations].connectable(server.me, str(array))
