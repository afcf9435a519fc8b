import asyncio
import multiprocessing
import os
import signal
import time

from tests.waiting import wait_until

COMMAND = ("-m", "jobledger", "relay", "tests.fixtures.forking_app:ledger", "--lease", 60)


def test_handlers_start_processes_as_a_script_does(ledger, fleet):
    methods = {"blocking": ["spawn", "forkserver"], "waiting_apart": ["spawn", "forkserver"]}
    relay = fleet.launch(*COMMAND, "--grace", 0)
    for name in ("blocking", "waiting", "blocking_apart", "waiting_apart"):
        assert ledger.ref(name).submit(methods=methods.get(name, [])).result(60) == []

    # Nor do the processes of a run that will not stop keep the relay from exiting.
    ledger.ref("forking").submit(name="busy")
    fleet.started("busy")
    relay.terminate()
    assert relay.wait(30) == 0


def test_a_fork_does_not_keep_its_dead_relay_from_being_proven_dead(ledger, fleet):
    relay = fleet.launch(*COMMAND)
    job = ledger.ref("forking").submit(name="orphan")
    (orphan,) = fleet.started("orphan")
    try:
        relay.kill()
        fleet.launch(*COMMAND)
        assert job.result(30) is None
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_a_fork_passes_no_signal_to_the_application_that_hosts_the_relay(ledger):
    @ledger.task(max_attempts=1)
    async def forking() -> int:
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
        process.start()
        process.terminate()
        await asyncio.to_thread(wait_until, lambda: not process.is_alive())
        return process.exitcode

    async def host():
        heard = []
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, heard.append, "SIGTERM")
        async with ledger.relay():
            return await (await forking.asubmit()).aresult(30), heard

    assert asyncio.run(host()) == (-signal.SIGTERM, [])


def test_a_fork_that_enters_a_copy_of_the_runs_context_cannot_submit(python):
    printed = python("""
        import contextvars, os, warnings
        from jobledger import Ledger, LedgerError

        warnings.simplefilter("ignore", DeprecationWarning)
        ledger = Ledger(schema=os.environ["SCHEMA"])
        ledger.migrate()

        @ledger.task
        def forks() -> int:
            copy = contextvars.copy_context()
            if (pid := contextvars.Context().run(os.fork)) == 0:
                try:
                    copy.run(ledger.ref("lost").submit)
                except LedgerError:
                    os._exit(7)
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        job = forks.submit()
        ledger.relay().run(until_idle=True)
        print(job.result(0))
        ledger.close()
    """)
    assert printed == "7\n"
