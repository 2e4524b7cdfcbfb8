"""`evalship init`, the workflow that it writes, and the composite action."""

import json
import os
import shutil
import socket
import subprocess
import sys
from functools import partial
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


def test_a_project_with_suites_gets_only_a_workflow_with_what_they_need(cli, project, write):
    write("evals/a.eval.yaml", "model: [anthropic:small, azure:mine]\ncases: [{input: 'groq:x'}]")
    write(
        "evals/more/b.eval.yaml",
        """
        models: {ours: {id: "local:org/small"}}
        target: {http: {url: "${APP_URL}/chat"}}
        checks: [similar]
        """,
    )
    said = cli("init").out
    assert sorted(it.name for it in (project / "evals").iterdir()) == ["a.eval.yaml", "more"]
    steps = yaml.safe_load((project / WORKFLOW).read_text())["jobs"]["gate"]["steps"]
    [env] = [step["env"] for step in steps if step.get("name") == "Gate"]
    names = ["ANTHROPIC_API_KEY", "APP_URL", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT"]
    assert list(env) == ["BASE", "NEEDS_KEYS", *names] and all(name in said for name in names)
    assert "evalship[local,otel,semantic] @" in (project / WORKFLOW).read_text()


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("azure:mine", ["AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT"]),
        ("bedrock:openai.gpt-oss-20b", ["AWS_BEARER_TOKEN_BEDROCK", "AWS_REGION"]),
        ("vllm:m", ["VLLM_API_KEY", "VLLM_BASE_URL"]),
        ("groq:m", ["GROQ_API_KEY", "GROQ_BASE_URL"]),
        ("mistral:m", ["MISTRAL_API_KEY"]),
    ],
)
def test_the_workflow_gets_all_that_its_provider_reads(cli, project, monkeypatch, model, names):
    monkeypatch.setenv("GROQ_BASE_URL", "http://localhost:1")
    said = cli("init", "--model", model).out
    steps = yaml.safe_load((project / WORKFLOW).read_text())["jobs"]["gate"]["steps"]
    [env] = [step["env"] for step in steps if step.get("name") == "Gate"]
    assert list(env) == ["BASE", "NEEDS_KEYS", *names]
    assert all(name in said and f"secrets.{name}" in env[name] for name in names)


def test_each_project_in_a_repository_gets_a_workflow_where_github_looks(cli, project, monkeypatch):
    (project / ".git").mkdir()
    cli("init", "services/bot")
    monkeypatch.chdir("services")
    cli("init")
    found = [yaml.safe_load(it.read_text()) for it in project.glob(".github/workflows/*")]
    folders = {it["jobs"]["gate"]["defaults"]["run"]["working-directory"] for it in found}
    assert folders == {"services/bot", "services"}
    assert len({it["concurrency"]["group"] for it in found}) == 2
    assert not list(project.glob("services/**/.github"))


@pytest.mark.parametrize(
    ("name", "text", "installed"),
    [
        ("bot/requirements.txt", "httpx\n", "httpx\n"),
        ("requirements.txt", "httpx\n", "httpx\n"),
        ("bot/pyproject.toml", "[build-system]", "install -e .\n"),
        ("bot/pyproject.toml", '[project]\ndependencies = ["a>1", "b"]', "a>1\nb\n"),
        ("bot/pyproject.toml", "[tool.ruff]", "\n"),
        ("bot/README.md", "", ""),
    ],
)
def test_the_workflow_installs_the_app(cli, write, project, name, text, installed):
    (project / ".git").mkdir()
    cli("init", "bot")
    write(name, text)
    write("bin/pip", '#!/bin/sh\nif [ "$2" = -r ]; then cat "$3"; else echo "$@"; fi').chmod(0o755)
    job = yaml.safe_load(Path(".github/workflows/evals-bot.yml").read_text())["jobs"]["gate"]
    done = run_step(job["steps"], project, "Install the app", cwd="bot")
    assert (done.returncode, done.stdout) == (0, installed)


def run_step(steps, project, name, cwd=".", **env):
    (script,) = [one["run"] for one in steps if one.get("name", "").startswith(name)]
    path = os.pathsep.join([f"{project}/bin", str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "RUNNER_TEMP": str(project), "SUITES": "evals", **env}
    return subprocess.run(["bash", "-ec", script], env=env, cwd=cwd, capture_output=True, text=True)


@pytest.fixture(params=["workflow", "action"])
def step(request, cli, server, project, monkeypatch, program):
    """Runs one step's script, in a repository with a baseline."""
    program("git")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-workflow")
    server.reply = '{"sentiment": "positive"}'
    cli("init")
    cli("baseline")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm a"
    subprocess.run(git, shell=True, check=True)
    if request.param == "action":
        steps = yaml.safe_load(ACTION.read_text())["runs"]["steps"]
    else:
        steps = yaml.safe_load((project / WORKFLOW).read_text())["jobs"]["gate"]["steps"]

    return partial(run_step, steps, project)


def test_a_regression_fails_the_job_and_leaves_a_report(step, server, project):
    suite = project / "evals/sentiment.eval.yaml"
    suite.write_text(suite.read_text().replace('"{{ input }}"', '"{{ input }} Be harsh."'))
    tones = {True: '{"sentiment": "negative"}', False: '{"sentiment": "positive"}'}
    server.reply = lambda call: tones["Be harsh." in call.text]
    assert step("Gate", OUTSIDER="false", NEEDS_KEYS="true", BASE="HEAD").returncode == 1
    comment = (project / "evalship.md").read_text()
    assert "10 broke, 10 fixed" in comment and "Your change broke" in comment


def test_the_base_is_the_commit_that_the_pull_request_was_merged_onto(step, server, project):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    stale, suite = git("rev-parse", "HEAD"), project / "evals/sentiment.eval.yaml"
    suite.write_text(suite.read_text() + "# Someone else's edit.\n")
    git("commit", "-am", "Another change")
    git("commit", "--allow-empty", "-m", "Stands for the merge")
    server.calls.clear()
    done = step("Gate", OUTSIDER="false", BASE=stale, GITHUB_SHA=git("rev-parse", "HEAD"))
    assert (done.returncode, server.calls) == (0, []) and "Skipped" in done.stdout
    assert "Skipped" not in step("Gate", OUTSIDER="false", BASE=stale, GITHUB_SHA="other").stdout


@pytest.mark.parametrize("step", ["action"], indirect=True)
@pytest.mark.parametrize("may_fetch", [True, False])
def test_the_action_fetches_the_base_into_a_shallow_clone(step, project, may_fetch):
    script = f"""
        git rev-parse HEAD
        git -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m b
        git clone -q --depth=1 {project.as_uri()} clone
        {"" if may_fetch else "git -C clone remote remove origin"}
    """
    base = subprocess.run(["sh", "-ec", script], check=True, capture_output=True, text=True).stdout
    done = step("Gate", cwd="clone", OUTSIDER="false", BASE=base.strip())
    assert done.returncode == 0
    assert ("Skipped" in done.stdout, "::warning" in done.stdout) == (may_fetch, not may_fetch)


def test_a_worse_provider_fails_the_night_and_costs_an_unrelated_change_nothing(step, server):
    server.reply = '{"sentiment": "negative"}'
    server.calls.clear()
    done = step("Gate", OUTSIDER="false", NEEDS_KEYS="true", BASE="HEAD")
    assert (done.returncode, server.calls) == (0, [])
    done = step("Gate", OUTSIDER="false", NEEDS_KEYS="true", BASE="")
    assert done.returncode == 1 and "10 broke" in done.stdout and "::warning" not in done.stdout


def test_the_workflow_runs_each_night_with_its_keys_and_comments_only_on_pull_requests(cli):
    cli("init")
    workflow = yaml.safe_load(Path(WORKFLOW).read_text())
    assert {"pull_request", "schedule"} <= workflow[True].keys()  # YAML reads `on` as true.
    job = workflow["jobs"]["gate"]
    for condition in job["env"]["OUTSIDER"], job["steps"][-1]["if"]:
        assert "github.event_name == 'pull_request' &&" in condition


def test_a_fork_gets_a_dry_run_and_a_visible_skip(step, server, project):
    server.calls.clear()
    done = step("Gate", OUTSIDER="true", NEEDS_KEYS="true", GITHUB_STEP_SUMMARY="summary.md")
    assert (done.returncode, server.calls) == (0, [])
    assert "::warning" in done.stdout
    assert "skipped" in (project / "summary.md").read_text()


@pytest.mark.real
def test_each_use_keeps_one_comment_up_to_date(step, write, project, program):
    program("jq")
    write("bin/gh", FAKE_GH).chmod(0o755)
    comments = [{"id": 1, "user": {"type": "User"}, "body": "<!-- evalship --> quoted"}]
    uses = [{}, {"FOLDER": "bot"}, {"GITHUB_JOB": "other"}]
    for number, use in enumerate(uses * 2, 2):
        write("comments.json", json.dumps(comments[:4]))
        write("evalship.md", "<!-- evalship -->\nThe report")
        assert step("Keep one", GITHUB_REPOSITORY="o/r", NUMBER="7", **use).returncode == 0
        body = (project / "evalship.md").read_text()
        assert "The report" in body
        comments.append({"id": number, "user": {"type": "Bot"}, "body": body})
    calls = (project / "calls").read_text().splitlines()
    assert [call.split()[-3] for call in calls] == [
        *["repos/o/r/issues/7/comments"] * 3,
        *[f"repos/o/r/issues/comments/{number}" for number in (2, 3, 4)],
    ]


def test_the_containers_health_check_ignores_a_proxy(server):
    check = ACTION.with_name("Dockerfile").read_text().partition("HEALTHCHECK CMD ")[2]
    script = json.loads(check.splitlines()[0])[-1].replace("http://127.0.0.1:8787", server.origin)
    with socket.socket() as proxy:  # It is bound but not listening, so it refuses connections.
        proxy.bind(("127.0.0.1", 0))
        env = {"http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}"}
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True)
    assert b"refused" not in done.stderr
    assert done.returncode == 0 or b"HTTP Error" in done.stderr


@pytest.mark.real
@pytest.mark.parametrize("model", ["azure:mine", "local:a/b"])
def test_actionlint_accepts_the_workflow_and_the_action(cli, write, project, program, model):
    subprocess.run(["git", "init", "-q"], check=True)
    cli("init", "--model", model)
    cli("init", "services/my bot", "--model", model)
    shutil.copy(ACTION, project)
    steps = [{"uses": "./", "with": {"suites": "evals", "needs-keys": "false"}}]
    job = {"runs-on": "ubuntu-latest", "steps": steps}
    write(".github/workflows/uses.yml", {"on": "pull_request", "jobs": {"gate": job}})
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

    said = cli("init").out
    assert f'pip install "evalship[local] @ {source}"' in said
    assert ("EVALSHIP_SOURCE" in said) != in_ci
    wanted = source if in_ci else "${{ vars.EVALSHIP_SOURCE }}"
    assert f"SOURCE: {wanted}\n" in (project / WORKFLOW).read_text()
