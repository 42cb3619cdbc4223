import asyncio
import time

import psutil
import pytest

from gpu_spawner.lab.observer import Observer
from tests.support.nvml import GPU_IS_LOST, NO_SUCH_PID


async def soon(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def is_still_running(observer):
    """The first report also covers what came before it."""
    observer.take_report()
    return observer.take_report()["is_running"]


@pytest.fixture
def until(server, monkeypatch):
    monkeypatch.setenv("GPU_SPAWNER_COUNT", "1")
    observer = Observer(server.app)

    async def until(**wanted):
        deadline = time.monotonic() + 60
        while True:
            observer.see(await server.get())
            if wanted.items() <= (report := observer.take_report()).items():
                return
            assert time.monotonic() < deadline, report
            await asyncio.sleep(0.1)

    until.observer = observer
    return until


async def test_an_exclusive_gpu_is_judged_by_its_utilization_and_a_failure_is_no_idleness(until, nvml):
    first, _ = nvml.add(utilization=80), nvml.add()
    await until(use="busy", utilization=0.4)
    until.observer.put_back({"use": "busy", "is_running": True})
    first.utilization = 0
    assert until.observer.take_report() == {"use": "busy", "utilization": None, "is_running": True}
    await until(use="idle", utilization=0, is_running=False)
    first.fail(GPU_IS_LOST)
    await until(use="unknown", utilization=None)


@pytest.mark.parametrize("kind", ["shared", "mig"])
async def test_a_neighbours_load_is_not_ours_and_an_open_gpu_is_not_idle(
    sole_opener, until, server, nvml, monkeypatch, kind
):
    monkeypatch.setenv("GPU_SPAWNER_SHARED", str(kind == "shared"))
    gpu = nvml.add(utilization=95) if kind == "shared" else nvml.add_mig("1g.5gb")[0]
    gpu.run(NO_SUCH_PID, 2**30)
    _, kernel = await server.start_kernel()
    await until(use="idle", utilization=None, is_running=False)

    client = kernel.client()
    client.start_channels()
    await client.execute(f"device = open({str(nvml.device_file)!r})", reply=True, timeout=60)
    gpu.run(kernel.provisioner.pid, 2**30)
    await until(use="open", is_running=False)
    client.execute("while True: pass")
    await until(use="busy", utilization=None, is_running=True)
    client.stop_channels()


@pytest.mark.parametrize("jp_argv", [["--ServerApp.jpserver_extensions", "jupyter_server_terminals=True"]])
async def test_a_terminals_command_is_running_and_a_shell_within_its_shell_is_not(until, server, nvml):
    nvml.add()
    terminals = server.app.web_app.settings["terminal_manager"]
    shell = terminals.get_terminal(terminals.create(shell_command=["sh"])["name"]).ptyproc
    shell.write("sh\nsleep 600\n")
    await soon(
        lambda: "sleep" in [each.name() for each in psutil.Process(shell.pid).children(recursive=True)]
    )
    assert is_still_running(until.observer)
    shell.sendintr()
    await until(is_running=False)
    await terminals.terminate_all()


async def test_a_short_cell_has_run_and_a_sleeping_one_is_running(until, server, nvml):
    nvml.add()
    _, kernel = await server.start_kernel()
    client = kernel.client()
    client.start_channels()
    await client.wait_for_ready(timeout=60)
    await soon(lambda: kernel.execution_state == "idle")
    await until(is_running=False)
    await client.execute("pass", reply=True, timeout=60)
    await until(is_running=True)
    await until(is_running=False)

    client.execute("import time; time.sleep(600)")
    await soon(lambda: kernel.execution_state == "busy")
    client.control_channel.send(client.session.msg("usage_request"))
    await client.get_control_msg(timeout=60)
    await asyncio.sleep(0.2)  # for the "idle" that follows the answer
    assert is_still_running(until.observer)
    client.stop_channels()


async def test_a_job_that_has_left_its_terminal_is_running(until, nvml, monkeypatch, tmp_path):
    nvml.add()
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", str(tmp_path))
    (flag := tmp_path / "go-on").touch()
    job = f"(for i in $(seq 3000000); do [ -e {flag} ] || break; done) &"
    await (await asyncio.create_subprocess_shell(job)).wait()
    await until(is_running=True)
    flag.unlink()
    await until(is_running=False)
