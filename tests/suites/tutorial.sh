# shellcheck shell=bash
# Reads docs/guides/tutorial.md as a program. Each fenced block is a step, by its language:
#
#   sh        commands, which must succeed; or with `sh fails`, fail
#   text      lines that those printed, in this order; … stands for anything
#   diff      a change to the project
#   rust      lines that stand so in the project's code

# Leaves each block in a file of its own, named blocks/NUMBER.LANGUAGE.
split_page() {
    mkdir "$SCRATCH/blocks"
    awk -v dir="$SCRATCH/blocks" '
        /^```./ { sub(/ /, "-"); file = sprintf("%s/%02d.%s", dir, ++count, substr($0, 4)); next }
        /^```$/ { file = ""; next }
        file { print >file }' docs/guides/tutorial.md
}

# printed EXPECTED OUTPUT
printed() {
    local wanted line
    while IFS= read -r wanted <&3; do
        wanted=$(sed 's/[][\\*?()]/\\&/g; s/ *… */*/g' <<<"$wanted")
        while IFS= read -r line <&4 || fail "no line is like '$wanted'"; do
            # shellcheck disable=SC2053 # It is a pattern.
            [[ $line != *$wanted* ]] || break
        done
    done 3<"$1" 4<"$2"
}

# quoted LINES
quoted() {
    [[ $(sed 's/^ *//' src/*.rs) == *"$(sed 's/^ *//' "$1")"* ]] || fail "the code lacks: $(<"$1")"
}

# run_commands BLOCK: their `cd` lasts.
run_commands() {
    bash -euc 'source "$1"; pwd >"$SCRATCH/place"' bash "$1" 2>&1 | tee "$SCRATCH/output" &&
        cd "$(<"$SCRATCH/place")" || return
}

# take BLOCK
take() {
    step "$(basename "$1"): $(head -n 1 "$1")"
    case $1 in
    *.sh) run_commands "$1" || fail "a command has failed" ;;
    *.sh-fails) if run_commands "$1"; then fail "it has succeeded"; fi ;;
    *.text) printed "$1" "$SCRATCH/output" ;;
    *.diff) git apply "$1" ;;
    *.rust) quoted "$1" ;;
    *) fail "what is such a block for?" ;;
    esac
}
