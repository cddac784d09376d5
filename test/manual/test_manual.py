"""Checks that the documentation matches the extension's catalog and source code."""

import re

import pytest

from tools.machine import ROOT, run_command

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
PUBLIC_OBJECT_CONDITION = "coalesce(obj_description(oid), '') NOT LIKE 'Internal:%%'"
EXTENSION_MEMBER_CONDITION = "oid IN (SELECT objid FROM pg_depend WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'weblog_ingest'))"


def get_documented_identifiers(section_heading):
    """Returns the identifiers in code spans under `section_heading` in docs/reference.md."""
    reference_text = (ROOT / "docs/reference.md").read_text()
    section_text = re.search(rf"^#+ {section_heading}\n(.*?)(?=^#|\Z)", reference_text, re.M | re.S)[1]
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", section_text))))


def test_reference_documents_every_setting(db):
    setting_names = db.fetch_column(
        "SELECT split_part(name, '.', 2) FROM pg_settings WHERE name LIKE 'weblog_ingest.%'"
    )
    assert len(setting_names) > 20 and set(setting_names) <= get_documented_identifiers("Settings")


def test_reference_documents_every_function_and_argument(db):
    function_and_argument_names = db.fetch_column(
        f"SELECT unnest(proname::text || proargnames) FROM pg_proc WHERE {EXTENSION_MEMBER_CONDITION} AND {PUBLIC_OBJECT_CONDITION}"
    )
    assert "get_location" in function_and_argument_names and set(
        function_and_argument_names
    ) <= get_documented_identifiers("Functions")


def test_reference_documents_every_table_and_view_column(db):
    relation_query = f"SELECT relname FROM pg_class WHERE relkind = %s AND {EXTENSION_MEMBER_CONDITION} AND {PUBLIC_OBJECT_CONDITION}"
    assert (
        {"dead_letters"} < set(db.fetch_column(relation_query, "r")) <= get_documented_identifiers("Tables")
    )
    assert "status" in db.fetch_column(relation_query, "v")
    for view_name in db.fetch_column(relation_query, "v"):
        view_columns = db.connection.execute(f"TABLE weblog_ingest.{view_name}").description
        assert {column.name for column in view_columns} <= get_documented_identifiers(view_name)


def test_documented_status_reasons_occur_in_source():
    source_text = "".join(
        path.read_text()
        for glob_pattern in ("src/**/*.[ch]", "sql/install/*")
        for path in ROOT.glob(glob_pattern)
    )
    source_text = re.sub(r'"\s+"', "", source_text)
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/operations.md").read_text(), re.M)
    documented_reasons = [
        reason for table_cell in first_cells for reason in re.findall(r"`([^`]+)`", table_cell)
    ]
    assert (
        len(documented_reasons) > 25
        and [reason for reason in documented_reasons if reason not in source_text] == []
    )


@pytest.mark.parametrize("page_path", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page_path):
    for linked_file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / linked_file if linked_file else page_path
        assert target_path.exists()
        target_headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.M) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w-]", "", section_heading.lower().replace(" ", "-"))
            for section_heading in target_headings
        ]


def test_includes_follow_documented_layer_order():
    layer_order = re.findall(r"^\| `src/(\w+)` ", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert set(layer_order) == {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
    for path in ROOT.glob("src/*/**/*.[ch]"):
        source_layer = path.relative_to(ROOT / "src").parts[0]
        for header_path in re.findall(r'#include "(\w+/[\w/]+\.h)"', path.read_text()):
            if (ROOT / "src" / header_path).exists():
                assert layer_order.index(header_path.split("/")[0]) >= layer_order.index(source_layer), (
                    path,
                    header_path,
                )


@pytest.mark.parametrize(
    ("allowed_directory", "usage_pattern"),
    [("catalog", r'"catalog/query\.h"'), ("launcher", r"\bshmem_lock\(|\bshmem->")],
)
def test_only_one_directory_uses_catalog_queries_or_shared_memory_lock(allowed_directory, usage_pattern):
    matching_paths = [
        path for path in ROOT.glob("src/**/*.[ch]") if re.search(usage_pattern, path.read_text())
    ]
    assert {path.relative_to(ROOT / "src").parts[0] for path in matching_paths} == {allowed_directory}


def test_documented_format_example_is_registered_and_decodes(tmp_path):
    example_code = re.search(r"```c\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)[1]
    (tmp_path / "words.c").write_text(
        example_code
        + """
        int main(void) {
            Layout layout = {format_find("words"), .value_count = 1};
            Decoder decoder = {.layout = &layout};
            DecodeResult decoded = decode_message(&decoder, (Bytes){0}, (Bytes){"one two", 7});
            return decoded.count != 2 || strcmp(decoded.records->next->values[0].text, "two") != 0;
        }"""
    )
    source_paths = [*ROOT.glob("src/format/**/*.c"), ROOT / "src/util/address.c", tmp_path / "words.c"]
    run_command("gcc", "-D_GNU_SOURCE", f"-I{ROOT}/src", *source_paths, "-ljson-c", "-o", tmp_path / "words")
    run_command(tmp_path / "words")
