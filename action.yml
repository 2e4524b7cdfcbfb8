name: evalship gate
description: Fail a pull request that makes an LLM feature worse, and keep one comment up to date.

inputs:
  suites:
    description: Suite files or folders, separated by spaces.
    default: evals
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
      env:
        # Pull requests from forks and from Dependabot get no secrets, and cannot comment.
        OUTSIDER: ${{ github.event_name == 'pull_request' && (github.event.pull_request.head.repo.full_name != github.repository || github.actor == 'dependabot[bot]') }}
        NEEDS_KEYS: ${{ inputs.needs-keys }}
        BASE: ${{ github.event.pull_request.base.sha }}
        SUITES: ${{ inputs.suites }}
      run: |
        read -ra arguments <<< "$SUITES"
        if [ "$OUTSIDER" = true ] && [ "$NEEDS_KEYS" = true ]; then
          evalship gate "${arguments[@]}" --dry-run
          note="The gate was skipped, because this pull request gets no keys. The suites are valid."
          echo "::warning title=evalship::$note"
          echo "$note" >> "$GITHUB_STEP_SUMMARY"
        else
          if git cat-file -e "$BASE^{commit}" 2> /dev/null; then arguments+=(--base "$BASE"); fi
          evalship gate "${arguments[@]}" --markdown "$RUNNER_TEMP/evalship.md"
        fi

    - name: Keep one comment up to date
      if: ${{ !cancelled() && inputs.comment == 'true' && github.event.pull_request.head.repo.full_name == github.repository && github.actor != 'dependabot[bot]' }}
      shell: bash
      env:
        GH_TOKEN: ${{ inputs.token }}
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
