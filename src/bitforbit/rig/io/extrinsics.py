"""A rigid transform from a file, or typed in."""

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.geometry import se3
from bitforbit.rig.io import array_files, documents, file_types, text
from bitforbit.rig.io import rotations as angles
from bitforbit.rig.io.documents import Entry
from bitforbit.rig.io.errors import Location, check_choice, listed, option, reading
from bitforbit.rig.io.records import Info, rows_of

MAX_BYTES = 1 << 20
_SAVED = ("calibration.json", "calibration.yaml")
_TITLE = re.compile(r'[\s"]*[^\W\d][^\[]*')
_DEVICE = re.compile(
    r"device_id\s*:\s*(\S+)\s+\(\s*roll,\s*pitch,\s*yaw,\s*tx,\s*ty,\s*tz\s*\)\s*:(.*)", re.I
)


def load_transform(
    path_or_text: Location,
    *,
    entry: str | int | None = None,
    inverse: bool = False,
    angle_unit: str | None = None,
    quaternion_order: str | None = None,
) -> np.ndarray:
    """A 4 x 4 from text, JSON, YAML, .npy or a saved calibration, or typed as "x y z roll pitch yaw deg".

    entry             the key or the device, in a file of several
    inverse           invert what is written
    angle_unit        deg or rad, for six numbers that are not followed by one
    quaternion_order  xyzw or wxyz, for seven numbers that are not followed by one
    """
    return read_transform(
        path_or_text, entry=entry, inverse=inverse, angle_unit=angle_unit, quaternion_order=quaternion_order
    )[0]


def read_transform(
    given: Location,
    *,
    entry: str | int | None = None,
    inverse: bool = False,
    angle_unit: str | None = None,
    quaternion_order: str | None = None,
    entry_keyword: str = "entry",
) -> tuple[np.ndarray, Info]:
    check_choice("angle_unit", angle_unit, angles.ANGLE_UNITS)
    check_choice("quaternion_order", quaternion_order, angles.ORDERS)
    said = documents.Conventions(angle_unit, quaternion_order)
    if isinstance(given, str) and _is_typed(given):
        where, form = repr(given[:200]), "typed"
        entries = _in_text(text.plain(given), where, said)
    else:
        with reading(given) as path:
            where, (form, entries) = str(path), _in_file(path, said)
    chosen = _chosen(entries, entry, where, entry_keyword)
    matrix = chosen.matrix()
    found = Info(
        os.fspath(given),
        "transform",
        form,
        frame=chosen.frame,
        parent_frame=chosen.parent_frame,
        fields=(chosen.name,) if chosen.name else (),
        transform=rows_of(matrix),
    )
    return _inverted(matrix, found) if inverse else (matrix, found)


def _inverted(matrix: np.ndarray, found: Info) -> tuple[np.ndarray, Info]:
    matrix = se3.inverted(matrix)
    return matrix, replace(
        found, frame=found.parent_frame, parent_frame=found.frame, transform=rows_of(matrix)
    )


def read_mount(given: Location, entry: str | int | None, inverse: bool | None) -> tuple[np.ndarray, Info]:
    """T_body_source. Where the file names its frames, the LiDAR's must be the one that points come from."""
    matrix, found = read_transform(given, entry=entry, entry_keyword="mount_entry")
    if inverse is None and found.frame and found.parent_frame:
        start, end = ("lidar" in each.casefold() for each in (found.frame, found.parent_frame))
        if start == end:
            raise Error(
                f"{found.path} takes points of {found.frame} into {found.parent_frame}, and a mount must "
                "take the source's into the body's frame. Say whether to invert it, with "
                f"{option('mount_inverse')} or its opposite."
            )
        if inverse := end:
            note = f"{found.path} takes {found.frame} into {found.parent_frame}, so the mount is its inverse."
            found = replace(found, notes=(note,))
    return _inverted(matrix, found) if inverse else (matrix, found)


def _is_typed(given: str) -> bool:
    numbers = re.findall(r"(?<![^\s,;\[(])[-+\N{MINUS SIGN}]?\.?\d", given)
    return len(numbers) >= 3 and not os.path.lexists(given) and not re.search(r"[/\\]|\.[a-z]{3,4}$", given)


def _in_file(path: Path, said: documents.Conventions) -> tuple[str, list[Entry]]:
    if path.is_dir():
        if not (saved := next(filter(Path.is_file, (path / name for name in _SAVED)), None)):
            raise Error(f"{path} holds no {_SAVED[0]}. Give a saved calibration's folder, or a file.")
        path = saved
    kind, where = file_types.of(path), str(path)
    if kind == "npy":
        array = se3.rigid(array_files.read_array(path), where)
        return "NumPy array", [documents.from_numbers("", array.ravel().tolist(), where, said)]
    if kind != "text" or path.stat().st_size > MAX_BYTES:
        what = f"over {MAX_BYTES:,} bytes long" if kind == "text" else file_types.NAMES[kind]
        raise Error(f"{path} is {what}, not a transform. Give a 4 x 4 as text, JSON, YAML or .npy.")
    content = "\n".join(text.lines_of(path))
    suffix = path.suffix.lower()
    if suffix == ".json" or content.lstrip().startswith("{"):
        return "JSON", documents.in_json(content, where, said)
    if suffix in (".yaml", ".yml"):
        return "YAML", documents.in_yaml(content, where, said)
    return "text", _in_text(content, where, said)


def _in_text(content: str, where: str, said: documents.Conventions) -> list[Entry]:
    content = re.sub(r"(^[ \t]*#|\s#\s|//).*", "", content, flags=re.MULTILINE)
    if devices := _DEVICE.findall(content):
        if len(devices) != content.lower().count("device_id"):
            raise Error(f"{where}: a device_id lacks its line (Roll,Pitch,Yaw,tx,ty,tz). Complete the file.")
        return [documents.device(name, _numbers(values, where)[0], where) for name, values in devices]
    labelled = re.findall(r"^[ \t]*([A-Za-z]\w*)[ \t]*:(.*\d.*)$", content, re.MULTILINE)
    rows = [(name, values) for name, values in labelled if len(values.split()) in (12, 16)]
    if rows:  # KITTI's calib.txt
        return [
            documents.from_numbers(name, _numbers(values, where)[0], where, said) for name, values in rows
        ]
    lines = [line for line in content.splitlines() if re.search(r"\w", line)]
    rest = list(itertools.dropwhile(_TITLE.fullmatch, lines))
    if len(rest) in (3, 4) and len(text.NUMBER.findall(rest[0].replace(",", " "))) >= 4:
        content = "\n".join(rest)  # Only above a matrix: above six numbers, a title may give their order.
    name = re.match(r"\s*([A-Za-z]\w*)\s*[:=]", content)
    values, said_here = _numbers(content[name.end() if name else 0 :], where)
    unit, order = said_here.angle_unit or said.angle_unit, said_here.order or said.order
    return [
        documents.from_numbers(name[1] if name else "", values, where, documents.Conventions(unit, order))
    ]


def _numbers(content: str, where: str) -> tuple[list[float], documents.Conventions]:
    """With the angle unit or the quaternion order, if a word among them gives one."""
    if bracketed := re.search(r"\([\d.]+\)", content):
        raise Error(f"{where}: {bracketed[0][:40]} may be a negative number. Write it with its sign alone.")
    content = re.sub(r"(np\.)?array|[\[\]()\"]", " ", content.replace("\N{DEGREE SIGN}", " deg "))
    spaced = re.split(r"[\s;]+", content.strip())
    # Commas are decimal marks only where the numbers stand apart without them.
    decimal = (
        "." not in content and len(spaced) >= 6 and all(re.fullmatch(r"[^,]+(,[^,]+)?|", x) for x in spaced)
    )
    tokens = [x.replace(",", ".") for x in spaced] if decimal else re.split(r"[\s;,]+", content)
    values, units, orders = [], set(), set()
    for token in filter(None, tokens):
        number, word = re.fullmatch(r"(.*?)([a-z]*)", token.lower(), re.DOTALL).groups()  # type: ignore[union-attr]
        known = not word or word in angles.ANGLE_UNIT_OF_WORD or word in angles.ORDERS
        if not known or (number and not text.NUMBER.fullmatch(number)):
            raise Error(f"{where}: {token[:40]!r} is not a number. {documents.FORMS}")
        values += [float(number)] if number else []
        units |= {angles.ANGLE_UNIT_OF_WORD[word]} if word in angles.ANGLE_UNIT_OF_WORD else set()
        orders |= {word} & set(angles.ORDERS)
    if len(units) > 1 or len(orders) > 1:
        raise Error(f"{where} says {listed(sorted(units | orders))}. Keep one.")
    return values, documents.Conventions(next(iter(units), None), next(iter(orders), None))


def _chosen(entries: list[Entry], entry: str | int | None, where: str, keyword: str) -> Entry:
    if not entries:
        raise Error(f"{where} holds no transform. {documents.FORMS}")
    names = [each.name for each in entries]
    if entry is None:
        fitting = [each for each in entries if each.name == documents.OURS] or entries
    else:
        fitting = [each for each in entries if each.name == str(entry)]
        fitting = fitting or [each for each in entries if f".{entry}." in f".{each.name}."]
    if len(fitting) == 1:
        return fitting[0]
    if names == [""]:
        raise Error(f"{where} holds one transform, without a name. Leave out {option(keyword)}.")
    asked = "" if entry is None else f", and {entry!r:.80} does not pick one"
    raise Error(f"{where} holds the transforms {listed(names)}{asked}. Choose with {option(keyword)}.")
