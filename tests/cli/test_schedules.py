import sys
from types import SimpleNamespace


def test_a_schedule_s_life(cli, ledger, echo, drain):
    drain()
    put = "schedules", "put", "a\x1b[2J", "echo", "--args", '{"value": "hi"}', "--key", "k"
    answer = cli(*put, "--cron", "@daily", "--tz", "Asia/Tokyo", "--priority", 3, "--json")
    assert answer["answer"] == "created" and answer["next_slot"].endswith("T15:00:00+00:00")
    assert "changed; next slot" in cli(*put, "--every", "2w", "--group", "g")
    shown = cli("schedules", "show", "a\x1b[2J", "--json")
    assert (shown["every"], len(shown["next_slots"])) == (14 * 86400, 5)
    assert shown["options"] == {"key": "k", "group": "g", "wake": "a\x1b[2J"}

    said = cli("schedules", "pause", "a\x1b[2J", "--why", "quiet") + cli("schedules", "list")
    assert "every 14 d" in said and said.count("paused") == 2
    job = ledger.job(cli("schedules", "trigger", "a\x1b[2J", "--json")["job_id"])
    for verb in ("resume", "show", "delete"):
        said += cli("schedules", verb, "a\x1b[2J")
    assert "\x1b[2J" not in said
    drain()
    assert (job.result(0), cli("schedules", "list", "--json")) == ("hi", [])
    for verb in ("show", "pause", "resume", "trigger", "delete"):
        assert "no schedule 'b'" in cli("schedules", verb, "b", code=1)


def test_a_list_says_where_it_stops(cli, ledger):
    for name in ("a:1", "a:2", "a:3", "b"):
        ledger.schedules.put(name, ledger.ref("t").request(), every=60)
    assert "--after 'a:2'" in cli("schedules", "list", "a:", "--limit", 2)
    rest = cli("schedules", "list", "a:", "--after", "a:2", "--json")
    assert [schedule["name"] for schedule in rest] == ["a:3"]


def test_bad_puts_store_nothing(cli, ledger, echo, drain):
    drain()
    for words, cause in [
        ([], "either --cron or --every"),
        (["--cron", "61 * * * *"], "bad minute"),
        (["--every", "1.5s"], "whole seconds"),
        (["--every", "1m", "--args", "[1]"], "a JSON object"),
        (["--every", "1m", "--args", "{a}"], "not JSON"),
        (["--every", "1m", "--args", '{"a": NaN}'], "NaN"),
        (["--every", "1m", "--on-busy", "reject"], "needs a key"),
    ]:
        assert cause in cli("schedules", "put", "s", "echo", *words, code=2)
    mistyped = "schedules", "put", "s", "ecko", "--every", "1m"
    assert "did you mean 'echo'" in cli(*mistyped, code=2)
    assert ledger.schedules.list() == []
    assert "created" in cli(*mistyped, "--new")


def test_with_the_app_a_put_checks_the_arguments(cli, ledger, add, drain, monkeypatch):
    drain()
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(ledger=ledger))
    put = "schedules", "put", "s", "add", "--every", "1m", "--app", "shop", "--args"
    for args, cause in ('{"a": "x"}', "integer"), ("{}", "required"), ('{"a": 1, "zz": 2}', "zz"):
        said = cli(*put, args, code=2)
        assert "the arguments of add" in said and cause in said
        assert cause in cli("submit", "add", "--app", "shop", "--args", args, code=2)
    assert "leave out --schema" in cli(*put, '{"a": 1}', code=2, schema="other")
    assert ledger.schedules.list() == []
    assert "created" in cli(*put, '{"a": 1}')
