name: evalship gate
description: >-
  Fail a pull request that makes an LLM feature worse, and keep one comment up to date. On any
  other event, such as a nightly schedule, gate the feature itself.

inputs:
  suites:
    description: Suite files or folders, separated by spaces or line breaks.
    default: evals
  working-directory:
    description: The project's folder, if it is not the root of the repository.
    default: .
  extras:
    description: Extras to install, such as "local,semantic".
    default: ""
  needs-keys:
    description: Set to false if the suites can run without secrets, so that forks are gated too.
    default: "true"
  comment:
    description: Whether to comment on the pull request. It needs write access to pull requests.
    default: "true"
  token:
    description: The token that comments.
    default: ${{ github.token }}

runs:
  using: composite
  steps:
    - name: Install evalship
      shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: python -m pip install "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"

    - name: Gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        # Pull requests from forks and from Dependabot get no secrets, and cannot comment.
        OUTSIDER: ${{ github.event_name == 'pull_request' && (github.event.pull_request.head.repo.full_name != github.repository || github.actor == 'dependabot[bot]') }}
        NEEDS_KEYS: ${{ inputs.needs-keys }}
        BASE: ${{ github.event.pull_request.base.sha }}
        SUITES: ${{ inputs.suites }}
      run: |
        rm -f "$RUNNER_TEMP/evalship.md"  # An earlier use in this job may have left its report.
        read -ra arguments <<< "${SUITES//$'\n'/ }"
        if [ "$OUTSIDER" = true ] && [ "$NEEDS_KEYS" = true ]; then
          evalship gate "${arguments[@]}" --dry-run
          note="The gate was skipped, because this pull request gets no keys. The suites are valid."
          echo "::warning title=evalship::$note"
          echo "$note" >> "$GITHUB_STEP_SUMMARY"
        else
          # GitHub may have merged the pull request onto a newer commit than its event names.
          if [ -n "$BASE" ] && [ "$(git rev-parse HEAD)" = "$GITHUB_SHA" ]; then
            BASE=$(git cat-file commit HEAD | awk '$1 == "parent" && !found++ { print $2 }')
          fi
          if [ -z "$BASE" ]; then
            echo "This is no pull request, so the feature itself is gated."
          elif git cat-file -e "$BASE^{commit}" 2> /dev/null || git fetch -q --no-tags --depth=1 origin "$BASE"; then
            arguments+=(--base "$BASE" --changed)
          else
            echo "::warning title=evalship::The old version is not in this clone, so it cannot be run. Check out with fetch-depth: 0."
          fi
          evalship gate "${arguments[@]}" --markdown "$RUNNER_TEMP/evalship.md"
        fi

    - name: Keep one comment up to date
      if: ${{ !cancelled() && inputs.comment == 'true' && github.event.pull_request.head.repo.full_name == github.repository && github.actor != 'dependabot[bot]' }}
      shell: bash
      env:
        GH_TOKEN: ${{ inputs.token }}
        NUMBER: ${{ github.event.pull_request.number }}
        FOLDER: ${{ inputs.working-directory }}
        SUITES: ${{ inputs.suites }}
        MATRIX: ${{ join(matrix.*, ', ') }}
        INDEX: ${{ strategy.job-index }}
      run: |
        report="$RUNNER_TEMP/evalship.md"
        [ -s "$report" ] || echo "The gate could not run. See the log of this job." > "$report"
        # Each use of this action has a comment of its own.
        use="$GITHUB_WORKFLOW / $GITHUB_JOB: $FOLDER/$SUITES $MATRIX"
        mark="<!-- evalship $(cksum <<< "$use $GITHUB_ACTION $INDEX" | cut -d ' ' -f 1) -->"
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
