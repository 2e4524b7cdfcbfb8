"""`evalship init`, the workflow that it writes, and the composite action."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ACTION = Path(__file__).parents[2] / "action.yml"
WORKFLOW = ".github/workflows/evals.yml"
FAKE_GH = """
    #!/bin/sh
    # Lists the comments in comments.json through the real jq, and records any other call.
    if [ "$2" = --paginate ]; then jq -r "$5" comments.json; else echo "$@" >> calls; fi
"""


@pytest.mark.parametrize(
    ("key", "model"),
    [
        ("OPENAI_API_KEY", "model: openai:"),
        ("ANTHROPIC_API_KEY", "model: anthropic:"),
        ("GEMINI_API_KEY", "model: gemini:"),
        ("NO_SUCH_KEY", "model: local:"),
    ],
)
def test_init_picks_a_model_from_the_keys_that_are_set(cli, project, monkeypatch, key, model):
    monkeypatch.setenv(key, "sk-never-written")
    assert cli("init", "app").code == 0
    assert model in (project / "app/evals/sentiment.eval.yaml").read_text()
    workflow = (project / "app" / WORKFLOW).read_text()
    assert (f"secrets.{key}" in workflow) == (model != "model: local:")
    assert "sk-never-written" not in workflow
    assert cli("run", "app/evals", "--dry-run").code == 0


def test_init_overwrites_nothing(cli, write):
    mine = write("evals/sentiment.csv", "mine")
    assert "Kept" in cli("init").out
    assert mine.read_text() == "mine"


@pytest.fixture(params=["workflow", "action"])
def step(request, cli, server, project, monkeypatch, program):
    """Runs one step's script, in a repository with a baseline."""
    program("git")
    monkeypatch.setenv("OPENAI_API_KEY", "scripted")
    server.reply = '{"sentiment": "positive"}'
    cli("init")
    cli("baseline")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm a"
    subprocess.run(git, shell=True, check=True)
    if request.param == "action":
        steps = yaml.safe_load(ACTION.read_text())["runs"]["steps"]
    else:
        steps = yaml.safe_load((project / WORKFLOW).read_text())["jobs"]["gate"]["steps"]

    def step(name, **env):
        (script,) = [one["run"] for one in steps if one.get("name", "").startswith(name)]
        path = os.pathsep.join(
            [f"{project}/bin", str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        env = {**os.environ, "PATH": path, "RUNNER_TEMP": str(project), "SUITES": "evals", **env}
        return subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)

    return step


def test_a_regression_fails_the_job_and_leaves_a_report(step, server, project):
    server.reply = '{"sentiment": "negative"}'
    assert step("Gate", OUTSIDER="false", NEEDS_KEYS="true", BASE="HEAD").returncode == 1
    assert "10 broke, 10 fixed" in (project / "evalship.md").read_text()


def test_a_fork_gets_a_dry_run_and_a_visible_skip(step, server, project):
    server.calls.clear()
    done = step("Gate", OUTSIDER="true", NEEDS_KEYS="true", GITHUB_STEP_SUMMARY="summary.md")
    assert (done.returncode, server.calls) == (0, [])
    assert "::warning" in done.stdout
    assert "skipped" in (project / "summary.md").read_text()


@pytest.mark.real
def test_one_comment_is_kept_up_to_date(step, write, project, program):
    program("jq")
    write("bin/gh", FAKE_GH).chmod(0o755)
    comments = [{"id": 1, "user": {"type": "User"}, "body": "<!-- evalship --> quoted"}]
    for _ in range(2):
        write("comments.json", json.dumps(comments))
        assert step("Keep one", GITHUB_REPOSITORY="o/r", NUMBER="7").returncode == 0
        body = (project / "evalship.md").read_text()
        comments.append({"id": 2, "user": {"type": "Bot"}, "body": body})
    created, updated = (project / "calls").read_text().splitlines()
    assert "repos/o/r/issues/7/comments" in created
    assert "PATCH repos/o/r/issues/comments/2" in updated


@pytest.mark.real
@pytest.mark.parametrize("model", ["openai:gpt-6-luna", "local:a/b"])
def test_actionlint_accepts_the_workflow_and_the_action(cli, write, project, program, model):
    cli("init", "--model", model)
    shutil.copy(ACTION, project)
    steps = [{"uses": "./", "with": {"suites": "evals", "needs-keys": "false"}}]
    job = {"runs-on": "ubuntu-latest", "steps": steps}
    write(".github/workflows/uses.yml", {"on": "pull_request", "jobs": {"gate": job}})
    subprocess.run(["git", "init", "-q"], check=True)
    done = subprocess.run([program("actionlint")], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(
    ("url", "source", "in_ci"),
    [
        ("https://me:token@example.org/e", "git+https://example.org/e@abc", True),
        ("ssh://git@example.org/e", "git+ssh://git@example.org/e@abc", False),
    ],
)
def test_init_installs_from_where_this_copy_came(
    cli, write, project, monkeypatch, url, source, in_ci
):
    write("evalship-1.dist-info/METADATA", "Name: evalship\nVersion: 1\n")
    write("evalship-1.dist-info/direct_url.json", {"url": url, "vcs_info": {"commit_id": "abc"}})
    monkeypatch.syspath_prepend(project)
    monkeypatch.setitem(sys.modules, "mistralrs", None)

    assert f'pip install "evalship[local] @ {source}"' in cli("init").out
    wanted = source if in_ci else "${{ vars.EVALSHIP_SOURCE }}"
    assert f"SOURCE: {wanted}\n" in (project / WORKFLOW).read_text()
