name: evals

on: pull_request

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: evals-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    env:
      # Pull requests from forks and from Dependabot get no secrets, and cannot comment.
      OUTSIDER: ${{ github.event.pull_request.head.repo.full_name != github.repository || github.actor == 'dependabot[bot]' }}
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

      - name: Gate
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
          NEEDS_KEYS: "__NEEDS_KEYS__"
          __KEY__
        run: |
          if [ "$OUTSIDER" = true ] && [ "$NEEDS_KEYS" = true ]; then
            evalship gate --dry-run
            note="The gate was skipped, because this pull request gets no keys. The suites are valid."
            echo "::warning title=evalship::$note"
            echo "$note" >> "$GITHUB_STEP_SUMMARY"
          else
            evalship gate --base "$BASE" --markdown "$RUNNER_TEMP/evalship.md"
          fi

      - name: Keep one comment up to date
        if: ${{ !cancelled() && env.OUTSIDER != 'true' }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          report="$RUNNER_TEMP/evalship.md"
          [ -s "$report" ] || printf '<!-- evalship -->\nThe gate could not run. See the log of this job.\n' > "$report"
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours='.[] | select(.user.type == "Bot" and (.body | startswith("<!-- evalship -->"))) | .id'
          id=$(gh api --paginate "$issues/$NUMBER/comments" --jq "$ours" | tail -n 1)
          if [ -n "$id" ]; then
            gh api --silent --method PATCH "$issues/comments/$id" --field "body=@$report"
          else
            gh api --silent "$issues/$NUMBER/comments" --field "body=@$report"
          fi
