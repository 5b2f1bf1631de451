"""Our evaluation of scripts against bash's own."""

import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshsweep.errors import InputError
from meshsweep.shell.files import Files
from meshsweep.shell.script import evaluate

SHOW = '#!/bin/sh\nprintf \'%s\\0\' "$#" "$@"\n'


def ours(folder, text, **variables):
    (folder / "job.sh").write_text(text)
    return evaluate(folder / "job.sh", Files(), variables, lambda words: words[0].text == "show")


def shown(folder, text, **variables):
    """The arguments of each `show`, with None for those that are not settled."""
    return [
        [None if w.unknown else w.text for w in each.words[1:]] for each in ours(folder, text, **variables).trainings
    ]


def assert_same_as_bash(folder, text):
    (folder / "show").write_text(SHOW)
    (folder / "show").chmod(0o755)
    script = ours(folder, text)
    environment = {"PATH": f"{folder}:/usr/bin:/bin"}
    printed = subprocess.run([shutil.which("bash"), "job.sh"], cwd=folder, env=environment, capture_output=True)
    found = [[str(len(each.words) - 1), *(word.text for word in each.words[1:])] for each in script.trainings]
    assert [word for words in found for word in words] == printed.stdout.decode().split("\0")[:-1], text
    assert found and not script.doubts, text


IDIOMS = {
    "continuations": "A=1\nshow --a $A \\\n  --b 2 \\\n\nB=3\nshow $B \\\n  `# why` \\\n  --c\\\n  --d=$A'z' a\\ b",
    "a backslash before a comment": "show a \\\n  b \\\n  # c\nshow d",
    "strings": 'A=" --x 1 \\\n  --y 2\n"\nA="$A --z \\"q\\""\nA+=" é"\nshow $A "$A" "" \'$A\' "$A"x${A}',
    "blanks before a substitution": 'A=1; B="  ${A} \\\n  $A\n  ${A}\t$((A))"\nshow "$B" "$A$"',
    "arrays": 'R=(--a 1 # why\n "b c")\nR+=(\n --d\n)\nE=()\nshow ${R[@]} "${R[@]}" "${R[*]}" ${#R[@]} ${R[1]} "${E[@]}"',
    "parts of arrays": 'R=(a b c); R[1]=x; i=2; show "${R[@]:1}" ${R[i]} ${R[$i]} $R ${R[i-1]}',
    "tables": 'declare -A H=([7b]=4096 ["13b"]=5120); H[1b]=2048; S=13b; show ${H[$S]} ${H[1b]} ${H["7b"]}',
    "defaults": 'E=; : ${C:=5}\n: "${D:="a b"}"\nshow ${A:-1} ${E:-2} ${E-3} ${1:-"x y"} ${C:+--c $C} ${A:+no} $D ${A:-${B:-$C}}',
    "more defaults": 'A=${A:-$((2*3))}; B=${B:-"/a/b"}; C=${C:-\'x\'}; D="${D:-1e-4}"; F=${F:--1}; G=${G:-}; show $A $B $C $D $F $G',
    "edits": "X=1_000_0; P=/a/b.c.d; show ${X//_} ${X/_/-} ${P##*/} ${P%.*} ${P%%.*} ${P#/} ${P:1:3} ${#P} ${P^^} ${P//\\//_}",
    "indirection": "H_7=4096; N=H_7; show ${!N}",
    "arithmetic": "A=3; B=A+1; show $((2**3**2)) $((-7/2)) $((-7%3)) $(( (A+1)*$A )) $[A+1] $((B*2)) $((10#08)) $((${A}>2?1:0))",
    "assignments in arithmetic": 'A=1; ((A+=2)); let B=A*2; let "C = B + 1"; ((A++)); declare -i D=A+1; show $A $B $C $D',
    "programs": 'A=4; show `expr $A \\* 2` $(expr $A / 2 + 1) $(echo $A) "$(basename /a/b)" $(( $(echo 2) * 3 ))',
    "if": "S=13B\nif [ $S = 7B ]; then H=1\nelif [[ $S == 1*B && ! -z $S ]]; then H=2\nelse H=3; fi\nshow $H",
    "tests": 'A=2; [ $A -gt 1 -a "$A" != 3 ] && B=1 || B=0; test -z "$U" && C=1; if (( A > 2 )); then D=1; else D=0; fi; show $B $C $D',
    "tests in brackets": 'A=2; if [ "$A" == "2" ] && [ ${A} -ge 2 ]; then B=1; fi; [[ ( $A = 1 || $A = 2 ) && -n $A ]] && C=1; show $B $C',
    "flags as commands": "A=true; B=false; if $A; then C=1; fi; if ! $B; then D=1; fi; show $C $D",
    "case": 'for S in 7b 13b x; do case "$S" in\n 7b|8b) H=1;;\n "13"*) H=2 ;;\n *) H=3\nesac; show $H; done',
    "loops": "for i in {1..3}; do [ $i = 2 ] && continue; A+=$i; done; n=0; while [ $n -lt 3 ]; do n=$((n+1)); done; show $A $n",
    "functions": 'A=1\nf() { local A=$1; B=$2; show $A "$@" $#; return; B=9; }\nfunction g { echo $(($1*2)); }\nf 5 "6 7"; show $A $B $(g 4)',
    "eval": 'A=1; C="show --a $A \'b c\' \\$A"; eval $C; eval "$C"; eval ${C} "&& show x"',
    "bash -c": 'export A=1; B=2; C="show \\$A ${B} \\${B:-3}"; bash -c "$C"; D=4 bash -c \'show $D $1\' x y',
    "a whole body in bash -c": "bash -c '\nA=2\nif [ $A = 2 ]; then\n  show --a $A \\\n --b\nfi\n'",
    "here-documents": 'A=1\nB=$(cat <<EOT\n{"a": $A, "b": ${A}, "c": $((A+1)), "d": \\$A}\nEOT\n)\nshow "$B"',
    "a script that is written": "A=1\ncat <<EOT > in.sh\n  B=$A\nshow \\$B \\\\\n  $A\nEOT\ncat >> in.sh <<'E'\nshow $1\nE\nbash in.sh x",
    "source": "echo 'A=5' > v.sh; source v.sh; . ./v.sh; show $A",
    "subshells": "A=1; (A=2; show $A); echo x | read A; { B=3; }; show $A $B",
    "redirects": "A=1 && show $A 2>err.txt b && cd . ; show c 2>&1 | cat\nshow d &\nwait",
    "options": "set -- --tp 4 x; while [[ $# -gt 0 ]]; do case $1 in --tp) T=$2; shift 2;; *) shift;; esac; done; show $T",
    "a local without a value": "A=4; f() { local A; show ${A:-1}; A=2; local A; show $A; }; f; show $A",
    "increments": "N=2; ((N++)); ((++N)); let --N; let ++N; show $N",
    "braces": 'for i in {1..8..3} {a,b} x{1,2}.y {3..1}; do show $i; done; show "{a,b}" {a}',
    "negated patterns": "for S in 1 2; do case $S in [^1]) H=a;; *) H=b;; esac; show $H; done",
    "a quoted name is unset": 'A=1; B=2; N=B; unset "A" $N; show ${A:-x} ${B:-y}',
    "exports": 'export A=1 B="a b"; export "C=3"; readonly D=4; unset B; set -a; E=5; sh -c \'show $A ${B:-no} $C $E\'',
}


@pytest.mark.parametrize("text", IDIOMS.values(), ids=IDIOMS)
def test_an_idiom_means_what_it_does_in_bash(tmp_path, text):
    assert_same_as_bash(tmp_path, text)


NUMBERS, TEXTS = st.sampled_from("ABC"), st.sampled_from("STU")
SMALL = st.integers(0, 12).map(str)
ARITHMETIC = st.recursive(
    SMALL | NUMBERS | NUMBERS.map("${}".format) | NUMBERS.map("${{{}}}".format),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from(["+", "-", "*", "<", ">=", "==", "&&", "||", "&"]), inner)
        | st.builds("{} {} {}".format, inner, st.sampled_from(["/", "%", "<<"]), st.integers(1, 5))
        | st.builds("({} ? {} : {})".format, inner, inner, inner)
        | inner.map("({})".format)
    ),
    max_leaves=5,
)
PLAIN = st.sampled_from(["--a", "b", "1_0", "x.y", "--c=2"])
REFERENCE = st.one_of(
    (NUMBERS | TEXTS).map("${{{}}}".format),
    st.builds("${{{}{}{}}}".format, TEXTS | st.just("V"), st.sampled_from([":-", ":+", "-"]), PLAIN),
    st.builds("${{{}{}}}".format, TEXTS, st.sampled_from(["//_", "%.*", "#--", "/b/c", ":1:2"])),
    ARITHMETIC.map("$(( {} ))".format),
)
QUOTED = (
    st.lists(PLAIN | REFERENCE | st.sampled_from([" ", "\n", " \\\n", "$S "]), max_size=4)
    .map("".join)
    .map('"{}"'.format)
)
WORD = st.lists(PLAIN | REFERENCE | QUOTED | st.just("'p q'"), min_size=1, max_size=2).map("".join)
WORDS = st.lists(WORD | st.sampled_from(['"${R[@]}"', "${R[@]}", "$T"]), max_size=3).map(" \\\n  ".join)
CONDITION = st.one_of(
    st.builds("[ ${} {} {} ]".format, NUMBERS, st.sampled_from(["-eq", "-lt", "-ge", "=", "!="]), SMALL),
    st.builds('[ {} "${}" ]'.format, st.sampled_from(["-z", "-n"]), TEXTS),
    st.builds("[[ ${} == *b* || ${} -gt {} ]]".format, TEXTS, NUMBERS, SMALL),
    ARITHMETIC.map("(( {} ))".format),
)
STATEMENT = st.recursive(
    st.one_of(
        st.builds("{}=$(( {} ))".format, NUMBERS, ARITHMETIC),
        st.builds("{}{}{}".format, TEXTS, st.sampled_from(["=", "+="]), WORD),
        st.builds("R{}=({})".format, st.sampled_from(["", "+"]), WORDS),
    ),
    lambda inner: (
        st.builds("if {}; then\n{}\nelif {}; then\n{}\nelse\n{}\nfi".format, CONDITION, inner, CONDITION, inner, inner)
        | st.builds("{} {} {{\n{}\n}}".format, CONDITION, st.sampled_from(["&&", "||"]), inner)
        | st.builds("case ${} in\n1|2)\n{}\n;;\n*)\n{}\n;;\nesac".format, NUMBERS, inner, inner)
        | st.builds("for {} in 1 2; do\n{}\ndone".format, NUMBERS, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(statements=st.lists(STATEMENT, min_size=1, max_size=5), last=WORDS)
def test_a_generated_script_gives_the_arguments_that_bash_gives(tmp_path_factory, statements, last):
    lines = ["A=1 B=2 C=7 S= T='a b' U=1_0.b R=()", *statements, f'show $A $B $C "$S" $T "$U" "${{R[@]}}" {last}']
    assert_same_as_bash(tmp_path_factory.mktemp("script"), "\n".join(lines))


def test_nothing_is_run(tmp_path):
    text = f"touch {tmp_path}/a; A=$(touch {tmp_path}/b; hostname); echo x > {tmp_path}/c; show $A `nproc` $((A+1))"
    assert shown(tmp_path, text) == [[None, None, None]]
    assert [path.name for path in tmp_path.iterdir()] == ["job.sh"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('if [ "$BIG" = 1 ]; then T=8; else T=2; fi; show $T', [None]),
        ("T=2; grep -q x f && T=8; show $T $((T*2))", [None, None]),
        ("T=2; if [ -f x ]; then T=2; fi; show $T", ["2"]),
        ('A="--a 1"; [ -d x ] && A="$A --load x"; A="$A --b"; show $A', ["--a", "1", None, None, "--b"]),
        ("R=(--a 1); [ -d x ] && R+=(--c); show ${R[@]}", ["--a", "1", None]),
        ("f() { if [ -f x ]; then T=2; return; fi; T=4; }; f; show $T", [None]),
        ("T=1; for h in $(hosts); do T=$((T+1)); done; show $T", [None]),
        ("T=$(nproc); show ${T:-4} ${U:-4}", [None, "4"]),
        ('if [ -z "$D" ]; then echo no; exit 1; else T=4; fi; [ -f x ] || exit 1; show $T $D', ["4", None]),
        ('[ $# -ne 2 ] && { echo usage; exit; }; : "${D:?give it}"; show $1 $D', [None, None]),
        ('A="$A --a"; B=$B; show $A $B', ["--a", None]),
        ("while true; do show 1; sleep 9; done", ["1"]),
    ],
)
def test_what_depends_on_the_machine_is_unsettled_and_guards_are_passed(tmp_path, text, expected):
    assert shown(tmp_path, text) == [expected]


def test_an_unsettled_value_names_its_line_and_a_variable_settles_it(tmp_path):
    text = "A=1\nT=$((N * 2))\nshow $T $2"
    assert str(ours(tmp_path, text).trainings[0].words[1].unknown) == "job.sh, line 2: $N is not set"
    assert shown(tmp_path, text, **{"N": "4", "2": "b"}) == [["8", "b"]]


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("f() { f; }; f", "nesting"),
        ("A=" + "$(echo " * 3000 + ")" * 3000, "nesting"),
        ("A=x; while true; do A=$A$A; done", "expanded characters"),
        ("for a in {1..999}; do for b in {1..999}; do :; done; done", "statements"),
        ("#" * 300_000, "characters each"),
    ],
    ids=range(5),
)
@pytest.mark.slow
def test_a_script_past_a_limit_is_refused(tmp_path, text, limit):
    with pytest.raises(InputError, match=limit):
        ours(tmp_path, text)


@pytest.mark.parametrize(
    "text", ["for a in 1; do for b in 1; do break 2; done; done", "case 1 in 1) A=1 ;& 2) A=2;; esac"]
)
def test_a_jump_that_is_not_followed_gives_a_doubt(tmp_path, text):
    assert "is not followed" in str(ours(tmp_path, f"{text}\nshow").doubts[0])
