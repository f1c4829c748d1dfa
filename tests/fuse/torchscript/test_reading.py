import json
import math
import random
import re
import subprocess
import sys

import numpy as np
import pytest

from bitforbit import Error
from bitforbit.fuse.torchscript import extract, load_ir

TENSOR = "Float(2, 3, strides=[3, 1], requires_grad=0, device=cuda:0)"


def scaling(factor):
    return f"""graph(%x.1 : {TENSOR},
      %alpha : int):
  %k : float = prim::Constant[value={factor}.]() # caf\u00e9.py:3:9
  %mode : str = prim::Constant[value="trunc"]()
  %y : {TENSOR} = aten::mul(%x.1, %k), scope: __module.a/__module.a.b # <string>:3:9
  %z : {TENSOR} = aten::add(%y, %x.1, %alpha)
  return (%z)
"""


def factors(source):
    """What each graph multiplies by. The interpreter saves compiling them all."""
    return [graph.reference(np.ones((2, 3), np.float32), 0)[0, 0] for graph in load_ir(source)]


def logged(text, prefix="[DEBUG tensorexpr_fuser.cpp:766] "):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def exported(text):
    return f"<GRAPH_EXPORT>\n{text}\n</GRAPH_EXPORT>\n"


TWO = scaling(2), scaling(3)
OPTIMISED = f"""graph(%a : Tensor):
  %b : {TENSOR}, %ok : bool = prim::TypeCheck[types=[{TENSOR}]](%a)
  %c : Tensor = prim::TensorExprGroup_0(%b)
  return (%c)
with prim::TensorExprGroup_0 = {TWO[0]}with prim::FallbackGraph_1 = {scaling(9)}\
with prim::CudaFusionGroup_2 = {TWO[1]}"""
FORMS = {
    "plain": "\n".join(TWO),
    "unindented": re.sub(r"(?m)^ +", "", "".join(TWO)),
    "on one line": " ".join(re.sub(r"(, scope|#).*", "", "".join(TWO)).split()),
    "no-break spaces": "".join(TWO).replace(" ", "\u00a0"),
    "a page": f'Raw\nimport os; os.abort()\nir = ["""{TWO[0]}""", """{TWO[1]}"""]\nif x:\nload_graph(ir)\n',
    "repr": f"graphs = {list(TWO)!r}",
    "json": json.dumps(TWO, indent=1),
    "markdown": "".join(f"My graph(s):\n```\n{text}```\n" for text in TWO),
    "prefixed": logged("".join(TWO), "[DUMP pass.cpp:1] "),
    "log": logged(scaling(9) + exported(TWO[0]) + OPTIMISED + exported(TWO[1])),
    "a job's log": logged("".join(map(exported, TWO)), "12:00 [rank0]: [DEBUG a.cpp:7] ").replace(
        "k)", "k)\nloss 1\n12:00 [DEBUG a.cpp:7] "
    ),
    "optimised": OPTIMISED,
}


@pytest.mark.parametrize("form", FORMS)
def test_graphs_are_found_however_they_were_kept(form):
    assert factors(FORMS[form]) == [2, 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_may_be_saved_in_any_usual_way(tmp_path, encoding, newline):
    path = tmp_path / "saved.log"
    path.write_text(FORMS["log"], encoding, newline=newline)
    assert factors(path) == factors(str(path)) == [2, 3]


def test_a_folder_is_read_in_natural_order(tmp_path):
    for number in 10, 2, 1:
        (tmp_path / f"group{number}.ir").write_text(scaling(number), "utf-8")
    (tmp_path / "._group1.ir").write_bytes(b"\0\5")
    (tmp_path / "README.txt").write_text("My graphs")
    assert factors(tmp_path) == [1, 2, 10]
    (tmp_path / "group3.ir").touch()
    with pytest.raises(Error, match=r"group3\.ir holds no"):
        load_ir(tmp_path)


@pytest.mark.parametrize("form", ["plain", "a page", "repr", "log"])
def test_a_graph_that_is_cut_short_is_rejected_wherever_the_cut_falls(form):
    text = FORMS[form]
    start, end = text.rindex("graph(%") + len("graph("), text.rindex("return (%z)") + len("return (%z")
    for cut in range(start, end + 1):
        with pytest.raises(Error, match=r"line \d+"):
            load_ir(text[:cut])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TWO[0].partition("\n")[2] + TWO[1], "line 1: .* start is missing"),
        (TWO[0].replace("  return (%z)\n", "") + TWO[1], "line 6: the graph stops"),
        (logged(TWO[0] + "</GRAPH_EXPORT>\n"), "line 8: </GRAPH_EXPORT> has no partner"),
        (logged(exported(TWO[0]) + exported("")), "line 11: no graph follows"),
        (logged("\n" + exported(TWO[0].replace("mul", "matmul"))), "line 7: aten::matmul is not supported"),
        ("\n\n" + repr([TWO[0].replace("::mul", "::mull")]), r"line 3: aten::mull .*nearest: mul"),
        (TWO[0].replace("%x.1, %k", "%x.1, %q"), "line 5: %q is used but not defined"),
        (TWO[0].replace("%z :", "%y :"), "line 6: %y is defined twice"),
        (TWO[0].replace("%x.1, %k", "%x.1"), "line 5: aten::mul with 1 operands"),
        (TWO[0].replace("value=2.", 'value="2"'), "line 3: '2' is no constant of type float"),
        (TWO[0].replace("value=2.", "value=2,5"), "line 3: expected name=value"),
        (TWO[0].replace("value=2.", "value=" + "9" * 30), "line 3: .* 64 bits"),
        (TWO[0].replace("Float", "ComplexFloat"), "line 1: tensors of ComplexFloat"),
        (TWO[0].replace("[3, 1]", "[1]"), "line 1: .* 2 sizes but 1 strides"),
        (TWO[0].replace("alpha : int", "alpha : Dict(str, int)"), "line 1: input %alpha"),
        (TWO[0].replace("aten::mul", "^Mine()"), "line 5: .Mine calls Python"),
        ("print('hello')\n", "holds no TorchScript graph"),
        ("missing.ir", "Cannot read missing.ir"),
        (b"graph(%x):", "neither a path nor text"),
    ],
    ids=lambda each: each[:40] if "\n" not in str(each) else "",
)
def test_an_error_names_the_line_and_the_cause(text, message):
    with pytest.raises(Error, match=message):
        load_ir(text)


def test_an_error_names_the_file(tmp_path):
    (tmp_path / "b.ir").write_text(TWO[0].replace("aten::add", "aten::conv2d"), "utf-8")
    with pytest.raises(Error, match=r"b\.ir, line 6: aten::conv2d"):
        load_ir(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("aten::add", "aten::conv2d", "line 13: aten::conv2d is not supported"),
        ("aten::mul", "^Mine()", "line 12: .Mine calls Python"),
        ("Float", "ComplexFloat", "line 8: tensors of ComplexFloat"),
        ("value=9.", 'value={"a": 1}', "line 10: expected a number"),
    ],
)
def test_a_graph_that_cannot_run_keeps_its_place_and_the_others_run(old, new, message):
    with pytest.warns(UserWarning, match=f"1 of 3 graphs cannot run.*{message}"):
        first, broken, last = load_ir(TWO[0] + scaling(9).replace(old, new) + TWO[1])
    x = np.ones((2, 3), np.float32)
    assert (first.reference(x, 0)[0, 0], last.reference(x, 0)[0, 0], last.name) == (2, 3, "the text:15")
    assert first.problem is None and re.search(message, broken.problem)
    for use in lambda: broken(x, 0), broken, broken.example, broken.explain:
        with pytest.raises(Error, match=message):
            use()


@pytest.mark.parametrize(
    ("declared", "printed", "asked"),
    [
        ("Double()", "{0.707107}", "float"),
        ("Double()", "{1}", "float"),
        ("Float(1, 1)", "{1e+06}", "float32(1, 1)"),
        ("Half(2)", " 0.0001  1.0000 [ CPUHalfType{2} ]", "float16(2)"),
        ("Half()", "{0.33325}", None),
        ("Double()", "{-0}", None),
        ("Float()", "{-inf}", None),
        ("Float(2)", " 1  3 [ CPUFloatType{2} ]", None),
        ("Long()", "{1234567}", None),
    ],
)
def test_a_constant_that_printing_may_have_rounded_is_asked_for(declared, printed, asked):
    (graph,) = load_ir(f"graph(%x):\n%c : {declared} = prim::Constant[value={printed}]()\nreturn (%c)")
    assert [str(value.type) for value in graph.inputs[1:]] == [asked] * bool(asked)
    if asked:
        with pytest.raises(Error, match=r"takes 2 arguments .* line 2: PyTorch printed %c with few digits"):
            graph(np.ones(1))
        given = graph.example()[1]
        assert np.array_equal(graph.reference(np.ones(1), given), given)


LIMITS = {
    "nested more than 32": "graph(%x : " + "(" * 5000,
    "nested more than 32 deep": "graph(%x : int" + "[]" * 5000,
    "more than 32 deep": "graph(%c : bool):" + " = prim::If(%c) block0():" * 5000,
    "more than 1,000 items": "graph(" + "".join(f"%x{n}, " for n in range(1001)) + "%y):",
    "more than 10,000 operations": "graph(%x):" + "".join(f"%{n} = aten::neg(%x)\n" for n in range(10_001)),
    "33 dimensions": "graph(%x : Float(" + "1, " * 32 + "1)):",
    "longer than 4 MB": "graph(%x):" + "# padding\n" * 500_000 + "return (%x)",
    "more than 10,000 graphs": "graph(%x): return (%x)\n" * 10_001,
}


@pytest.mark.parametrize("message", LIMITS)
def test_each_limit_is_stated(message):
    with pytest.raises(Error, match=message):
        load_ir(LIMITS[message])


def test_a_huge_file_is_rejected(tmp_path):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(extract.MAX_BYTES + 1)
    with pytest.raises(Error, match="more than 64 MB"):
        load_ir(tmp_path)


@pytest.mark.parametrize(
    ("declared", "printed", "expected"),
    [
        ("float", "9.9999999999999995e-21", 1e-20),
        ("float", "-inf", -math.inf),
        ("float", "3", 3.0),
        ("bool", "1", True),
        ("Double(requires_grad=0, device=cpu)", "{-0}", -0.0),
        ("Half(1, 1, strides=[1, 1])", "{1.5}", np.float16([[1.5]])),
        ("Long()", "{9007199254740993}", 2**53 + 1),
        ("Int(3)", " 1 -2  3 [ CPUIntType{3} ]", np.int32([1, -2, 3])),
        ("Double(2)", "0.01 *  1.0000  2.0000 [ CUDADoubleType{2} ]", [0.01, 0.02]),
        ("Tensor", "(1,.,.) =   1  2  (2,.,.) =   3  4 [ CPULongType{2,1,2} ]", [[[1, 2]], [[3, 4]]]),
    ],
)
def test_constants_keep_their_value(declared, printed, expected):
    text = f"graph(%x):\n%c : {declared} = prim::Constant[value={printed}]()\nreturn (%c)"
    got, expected = (
        np.asarray(load_ir(text, exact_constants=True)[0].reference(np.ones(1))),
        np.asarray(expected),
    )
    assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("Float(SS(-2), *, 3, strides=[*, 3, 1], device=cpu)", "float32(*, *, 3)"),
        ("BFloat16(2:3, 3:1)", "bfloat16(2, 3)"),
        ("Double(requires_grad=0, device=cuda:0)", "float64()"),
        ("Tensor(requires_grad=0)", "Tensor"),
        ("(Tensor[], int?)", "(Tensor[], int?)"),
    ],
)
def test_types_of_every_age_are_read(printed, shown):
    assert str(load_ir(f"graph(%x : {printed}):\nreturn (%x)")[0].inputs[0].type) == shown


@pytest.mark.filterwarnings("ignore:.*graphs cannot run")
@pytest.mark.slow
def test_no_damage_to_a_text_gives_anything_but_an_error():
    rng, outcomes = random.Random(0), {True: 0, False: 0}
    texts = [re.findall(r"\w+|\s+|.", value) for value in FORMS.values()]
    words = [
        *{word: 0 for text in texts for word in text},
        "\0",
        "\\",
        "{",
        "}",
        "?",
        "block0(",
        "->",
        "1e999",
    ]
    for _ in range(3000):
        text = list(rng.choice(texts))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.choice([0, 1, 1, 8])] = rng.choices(words, k=rng.randint(0, 2))
        try:
            outcomes[bool(load_ir("".join(text) + "\n"))] += 1
        except Error:
            outcomes[False] += 1
    assert min(outcomes.values()) > 200


@pytest.mark.slow
def test_loading_and_running_need_no_pytorch():
    code = f"""import sys; sys.modules["torch"] = None
import numpy as np
from bitforbit.fuse.torchscript import load_ir
assert load_ir({TWO[0]!r})[0](np.ones((2, 3), np.float32), 3).sum() == 30"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_saved_page_holds_the_thirty_groups(shared):
    def outline(path):
        bodies = [graph.parsed.body for graph in load_ir(shared / "fuse" / path)]
        return [
            [
                (statement.operation, repr(statement.inputs), statement.attributes)
                for statement in body.statements
            ]
            for body in bodies
        ]

    assert outline("gist_page.txt") == outline("isoneutral") and len(outline("isoneutral")) == 30
    assert [graph.operations for graph in load_ir(shared / "fuse" / "public" / "graph_export.log")] == [3]
