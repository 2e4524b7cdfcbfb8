name: __NAME__

on:
  pull_request:
  # Each night, it gates the feature itself, which catches a provider that has got worse.
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: __NAME__-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    defaults:
      run:
        working-directory: __FOLDER__
    env:
      # Pull requests from forks and from Dependabot get no secrets, and cannot comment.
      OUTSIDER: ${{ github.event_name == 'pull_request' && (github.event.pull_request.head.repo.full_name != github.repository || github.actor == 'dependabot[bot]') }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"

      - name: Install evalship
        env:
          SOURCE: __SOURCE__
        run: pip install "evalship__EXTRAS__ @ ${SOURCE:?set the repository variable EVALSHIP_SOURCE to a git+https URL}"

      # Targets and checks import your code. Edit this step if your app installs in another way.
      - name: Install the app
        run: |
          until [ -f requirements.txt ] || [ -f pyproject.toml ] || [ -f setup.py ]; do
            if [ -e .git ] || [ "$PWD" = / ]; then exit 0; fi
            cd ..
          done
          if [ -f requirements.txt ]; then pip install -r requirements.txt; fi
          if [ -f setup.py ] || { grep -qs '^\[build-system' pyproject.toml && ! grep -q '^package-mode *= *false' pyproject.toml; }; then
            pip install -e .
          elif [ -f pyproject.toml ]; then
            python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer).get("project", {}).get("dependencies", []), sep="\n")' < pyproject.toml > "$RUNNER_TEMP/dependencies.txt"
            pip install -r "$RUNNER_TEMP/dependencies.txt"
          fi

      - name: Gate
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
          NEEDS_KEYS: "__NEEDS_KEYS__"
          __SETTINGS__
        run: |
          if [ "$OUTSIDER" = true ] && [ "$NEEDS_KEYS" = true ]; then
            evalship gate --dry-run
            note="The gate was skipped, because this pull request gets no keys. The suites are valid."
            echo "::warning title=evalship::$note"
            echo "$note" >> "$GITHUB_STEP_SUMMARY"
          elif [ -n "$BASE" ]; then
            # GitHub may have merged the pull request onto a newer commit than its event names.
            if [ "$(git rev-parse HEAD)" = "$GITHUB_SHA" ]; then BASE=$(git rev-parse HEAD^); fi
            evalship gate --base "$BASE" --changed --markdown "$RUNNER_TEMP/evalship.md"
          else
            evalship gate
          fi

      - name: Keep one comment up to date
        if: ${{ !cancelled() && github.event_name == 'pull_request' && env.OUTSIDER != 'true' }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          FOLDER: __FOLDER__
        run: |
          report="$RUNNER_TEMP/evalship.md"
          [ -s "$report" ] || echo "The gate could not run. See the log of this job." > "$report"
          # Each workflow and job has a comment of its own.
          use="$GITHUB_WORKFLOW / $GITHUB_JOB: $FOLDER"
          mark="<!-- evalship $(cksum <<< "$use" | cut -d ' ' -f 1) -->"
          body=$(cat "$report")
          printf '%s\n%s\n\n<sub>%s</sub>\n' "$mark" "$body" "$use" > "$report"
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours='.[] | select(.user.type == "Bot" and (.body | startswith("'"$mark"'"))) | .id'
          id=$(gh api --paginate "$issues/$NUMBER/comments" --jq "$ours" | tail -n 1)
          if [ -n "$id" ]; then
            gh api --silent --method PATCH "$issues/comments/$id" --field "body=@$report"
          else
            gh api --silent "$issues/$NUMBER/comments" --field "body=@$report"
          fi
