import datetime
import shutil
import zipfile
from itertools import chain, repeat
from pathlib import Path

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from datamodules.findings import Findings
from datamodules.tables.table import TableFormat, read_table
from datamodules.tables.workbook import Workbook
from lit_tasks import UserError
from tests.helpers import TABLES
from tests.memory import memory_cap

SHEET, STRINGS, STYLES, BOOK = "xl/sheet.xml", "xl/sharedStrings.xml", "xl/styles.xml", "xl/workbook.xml"
LINKS = "xl/_rels/workbook.xml.rels"
THREE = [["photos/001.png", "1.5"], ["photos/002.png", "2.5"], ["photos/003.png", "3.5"]]
ROWS = "".join(f'<row><c t="s"><v>{place}</v></c><c><v>{row[1]}</v></c></row>' for place, row in enumerate(THREE))


def link(name, kind, target):
    return f'<Relationship Id="{name}" Type="http://schemas.openxmlformats.org/{kind}" Target="{target}"/>'


# The start and the end of each part.
PARTS = {
    "_rels/.rels": ("<Relationships>" + link("a", "officeDocument", BOOK), "</Relationships>"),
    LINKS: (
        "<Relationships>"
        + link("a", "worksheet", f"/{SHEET}")
        + link("b", "sharedStrings", "sharedStrings.xml")
        + link("c", "styles", "styles.xml"),
        "</Relationships>",
    ),
    BOOK: ('<workbook><sheets><sheet name="Trays" r:id="a"/>', "</sheets></workbook>"),
    SHEET: (f'<x:worksheet><x:dimension ref="A1:A1"/><x:sheetData>{ROWS}', "</x:sheetData></x:worksheet>"),
    STRINGS: ('<sst uniqueCount="4000000000">' + "".join(f"<si><t>{row[0]}</t></si>" for row in THREE), "</sst>"),
    STYLES: ("<styleSheet><cellXfs><xf/>", "</cellXfs></styleSheet>"),
}


def workbook(additions, method=zipfile.ZIP_DEFLATED, declared=None, prologue=""):
    """Write the three rows, with more pieces of XML in some parts."""
    with zipfile.ZipFile("book.xlsx", "w", method, compresslevel=1) as archive:
        for name in PARTS | additions:
            start, end = PARTS.get(name, ("", ""))
            with archive.open(name, "w") as part:
                for piece in chain([prologue, start], additions.get(name, []), [end]):
                    part.write(piece.encode())
        if declared:
            archive.getinfo(SHEET).file_size = declared


def megabytes(count, piece):
    return repeat(piece * (2**20 // len(piece)), count)


def more_sheets(count):
    return {
        LINKS: (link(number, "worksheet", "sheet.xml") for number in range(count)),
        BOOK: (f'<sheet name="{number}" r:id="{number}"/>' for number in range(count)),
    }


@pytest.fixture
def read():
    shutil.copytree(TABLES / "photos", "photos")

    def capped(**options):
        with memory_cap(150):
            return read_table(Path("book.xlsx"), None, TableFormat(**options), Findings())

    return capped


@pytest.mark.parametrize("epoch", [WINDOWS_EPOCH, MAC_EPOCH])
def test_values_are_those_that_openpyxl_reads(epoch):
    (book := openpyxl.Workbook()).epoch = epoch
    book.active.append([1, -2, 1.5e-20, 10**15, "007", " a & b\nc ", "样品", True, False, None, "=1+1", "#N/A", 0])
    book.active.append([])
    book.active.append([datetime.datetime(2024, 5, 1, 9), datetime.time(9, 30), datetime.timedelta(hours=30), 0.25])
    book.active.append([None, CellRichText("plain ", TextBlock(InlineFont(b=True), "bold")), 45000, 12])
    for cell, code in {"D3": "0%", "C4": "d-mmm", "D4": '0 "days"'}.items():
        book.active[cell].number_format = code
    book.save("book.xlsx")
    for path in (Path("book.xlsx"), TABLES / "workbook.xlsx"):
        ours = Workbook(path.read_bytes(), path)
        for sheet in openpyxl.load_workbook(path, data_only=True):
            expected = {(c.row, c.column): repr(c.value) for row in sheet for c in row if c.value is not None}
            cells = {(r, c): value for r, row in ours.rows(sheet.title) for c, value in enumerate(row, 1)}
            assert {place: repr(value) for place, value in cells.items() if value is not None} == expected


def test_formulas_give_their_stored_result_and_phonetic_guides_are_left_out(read):
    text = "<r><t>photos/</t></r><r><t>004.png</t></r><rPh><t>フォト</t></rPh>"
    rows = [
        '<row r="7"><c r="A7" t="s"><v>3</v></c><c r="B7"><f>B1*3</f><v>4.5</v></c></row>',
        f'<row><c t="inlineStr"><v>0</v><is>{text}</is></c><c t="str"><f>TEXT(B7)</f><v>4.5</v></c></row>',
    ]
    workbook({STRINGS: [f"<si>{text}</si>"], SHEET: rows})
    assert [(row.line, *row.cells) for row in read().rows[3:]] == [(line, "photos/004.png", "4.5") for line in (7, 8)]


ORDINARY = {
    "formatted last column": lambda: {SHEET: (f'<row><c r="XFD{r}" s="0"/></row>' for r in range(4, 20_000))},
    "formatted to the last row": lambda: {
        SHEET: (f'<row r="{r}" s="0" customFormat="1"><c r="B{r}" s="0"/></row>' for r in range(4, 2**20 + 1))
    },
    "many sheets": lambda: more_sheets(1000),
    "many shared strings": lambda: {STRINGS: (f"<si><t>text {number}</t></si>" for number in range(500_000))},
    "many styles": lambda: {STYLES: megabytes(20, '<xf numFmtId="14" fontId="0"><alignment wrapText="1"/></xf>')},
    "a bomb that is not needed": lambda: {"xl/theme/theme1.xml": megabytes(600, " ")},
}


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.slow
def test_what_holds_no_values_takes_little_memory(read, kind):
    workbook(ORDINARY[kind]())
    assert [row.cells for row in read().rows] == THREE


def test_a_stray_cell_keeps_its_place(read):
    workbook({SHEET: [ROWS * 500, '<row r="1048576"><c r="XFD1048576"><v>7</v></c></row>']})
    table = read()
    assert [row.cells for row in table.rows[:-1]] == THREE * 501
    assert (table.rows[-1].line, table.rows[-1][16_383]) == (1_048_576, "7")


def test_the_first_sheet_that_names_images_is_read_unless_another_is_chosen(read):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for name, count in (("First", 400), ("Second", 2)):
        sheet = book.create_sheet(name)
        for number in range(count):
            sheet.append(["photos/001.png", number])
    book.save("book.xlsx")
    assert len(read().rows) == 400 and "sheet 'First'. 'Second' list images too" in read().findings.notes[0]
    assert len(read(sheet="Second").rows) == 2
    with pytest.raises(UserError, match="no sheet 'Third'; it has 'Sheet', 'First', 'Second'"):
        read(sheet="Third")


EXCESSIVE = {
    "bytes unpacked": lambda: {STRINGS: [f"<si><t>{'x' * 10**5}</t></si>"], SHEET: [ROWS.replace(">0<", ">3<") * 6000]},
    "50,000,000 XML tags": lambda: {SHEET: megabytes(200, "<c/>")},
    "10,000,000 values": lambda: {SHEET: megabytes(160, f"<row>{'<c><v>7</v></c>' * 10}</row>")},
    "10,000,000 cells": lambda: {SHEET: repeat('<row><c r="XFD1"><v>7</v></c></row>', 20_000)},
    "1,000,000 styles": lambda: {STYLES: megabytes(100, "<xf/>")},
    "10,000 sheets": lambda: more_sheets(10_000),
    "a text of more than": lambda: {STRINGS: chain(["<si>"], megabytes(200, f"<r><t>{'x' * 999}</t></r>"))},
    "too deep": lambda: {STYLES: megabytes(100, "<xf>")},
    "too long": lambda: {BOOK: chain(['<sheet name="'], megabytes(200, "x"))},
}


@pytest.mark.parametrize("message", EXCESSIVE)
def test_a_workbook_past_a_limit_is_refused(read, message):
    workbook(EXCESSIVE[message]())
    with pytest.raises(UserError, match=rf"book\.xlsx .*{message}"):
        read()


@pytest.mark.parametrize("part", PARTS)
def test_a_bomb_in_any_part_is_refused(read, part):
    workbook({part: megabytes(200, " ")})
    with pytest.raises(UserError, match="a text of more than"):
        read()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"declared": 2**30}, "536,870,912 bytes unpacked"),
        ({"declared": 1000}, "Bad CRC"),
        ({"declared": 1000, "method": zipfile.ZIP_BZIP2}, "not packed as"),
        ({"prologue": '<!DOCTYPE a [<!ENTITY b "c">]>'}, "declares a document type"),
    ],
)
def test_sizes_that_lie_and_entities_are_refused(read, options, message):
    workbook({SHEET: megabytes(200, " ")}, **options)
    with pytest.raises(UserError, match=message):
        read()
