# $cache/release: the source of release 0.1, from this clone's history. It runs on .venv's packages.
# shellcheck shell=bash disable=SC2034
packages="git"
needs="launcher"
commit=6a172acedb62daa5ef7f67e23cccce003c6dcd78

unpack() {
    mkdir "$1"
    git archive "$commit" | tar -x -C "$1"
    .venv/bin/python -m compileall -q "$1/src"
}

build() {
    if git cat-file -e "$commit" 2>/dev/null; then
        cached release "$(key "$commit")" unpack
    else
        say "This clone's history lacks the release, ${commit:0:7}, so tests/release will be skipped."
    fi
}
