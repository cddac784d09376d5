"""Writes small MMDB files in the record layouts of several vendors."""

import json
import time
from unittest import mock

from mmdb_writer import MMDBWriter
from netaddr import IPSet

LOCATIONS = {
    "81.2.69.160/27": ("GB", "England", "London"),
    "89.160.20.112/28": ("SE", "Östergötland County", "Linköping"),
    "216.160.83.56/29": ("US", "Washington", "Milton"),
    "67.43.156.0/24": ("BT", None, None),
    "2001:218::/32": ("JP", None, None),
    "2001:480::/32": ("CN", 'Quote " and \\ slash', "𠮷野"),
}


def format_location(country_code, state_name, city_name):
    """Returns the expected result of get_location, which is in the format of json.dumps."""
    return json.dumps({"country": country_code or "", "state": state_name or "", "city": city_name or ""})


def build_maxmind_record(country_code, state_name, city_name):
    mmdb_record = {"country": {"iso_code": country_code, "names": {"en": f"Land of {country_code}"}}}
    if city_name:
        mmdb_record["subdivisions"] = [{"names": {"en": state_name}}, {"names": {"en": "A smaller region"}}]
        mmdb_record["city"] = {"names": {"de": "Stadt", "en": city_name}}
        mmdb_record["postal"] = {"code": "AB1"}
        mmdb_record["location"] = {"latitude": 51.5142, "longitude": -0.0931, "time_zone": "Europe/London"}
    return mmdb_record | {"registered_country": {"iso_code": "ZZ"}}


def build_dbip_record(country_code, state_name, city_name):
    return {"country_code": country_code, "state1": state_name or "", "state2": "", "city": city_name or ""}


def build_ipinfo_record(country_code, state_name, city_name):
    mmdb_record = {
        "country": f"Land of {country_code}",
        "country_code": country_code,
        "region": state_name,
        "city": city_name,
    }
    return {field_name: field_value for field_name, field_value in mmdb_record.items() if field_value} | {
        "latitude": "51.5142",
        "asn": "AS64496",
    }


def write_mmdb(
    path, build_record=build_maxmind_record, locations_by_network=LOCATIONS, ip_version=6, build_epoch=None
):
    mmdb_writer = MMDBWriter(
        ip_version=ip_version, ipv4_compatible=ip_version == 6, database_type="Test-City"
    )
    for cidr, location_fields in locations_by_network.items():
        if ip_version == 6 or ":" not in cidr:
            mmdb_writer.insert_network(IPSet([cidr]), build_record(*location_fields))
    with mock.patch("mmdb_writer.time", time=lambda: build_epoch or time.time()):
        mmdb_writer.to_db_file(str(path))
    path.chmod(0o644)
    return path
