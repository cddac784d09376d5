CREATE FUNCTION @extschema@.get_location(ip text) RETURNS text
LANGUAGE c STRICT STABLE PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'weblog_location_of_text';
COMMENT ON FUNCTION @extschema@.get_location(text) IS 'Country, state and city of an address, as JSON';

CREATE FUNCTION @extschema@.get_location(ip inet) RETURNS text
LANGUAGE c STRICT STABLE PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'weblog_location_of_inet';
COMMENT ON FUNCTION @extschema@.get_location(inet) IS 'Country, state and city of an address, as JSON';

CREATE TYPE weblog_ingest.location AS (
    country_code text,
    country_name text,
    state text,
    city text,
    postal_code text,
    latitude double precision,
    longitude double precision,
    time_zone text,
    asn bigint,
    organisation text
);
COMMENT ON TYPE weblog_ingest.location IS 'The location and autonomous system of an IP address';

CREATE FUNCTION weblog_ingest.geoip(ip text) RETURNS weblog_ingest.location
LANGUAGE c STRICT STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'weblog_geoip_of_text';
COMMENT ON FUNCTION weblog_ingest.geoip(text) IS 'The location of an address, as typed columns';

CREATE FUNCTION weblog_ingest.geoip(ip inet) RETURNS weblog_ingest.location
LANGUAGE c STRICT STABLE PARALLEL SAFE COST 50 AS 'MODULE_PATHNAME', 'weblog_geoip_of_inet';
COMMENT ON FUNCTION weblog_ingest.geoip(inet) IS 'The location of an address, as typed columns';

CREATE FUNCTION weblog_ingest.client_address(ip text) RETURNS inet
LANGUAGE c STRICT IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'weblog_client_address';
COMMENT ON FUNCTION weblog_ingest.client_address IS 'The client IP address parsed from a log field or proxy header, or NULL if it is invalid';

CREATE FUNCTION weblog_ingest.geoip_files(
    OUT path text, OUT type text, OUT built timestamptz, OUT loaded timestamptz, OUT error text)
RETURNS SETOF record LANGUAGE c ROWS 2 AS 'MODULE_PATHNAME', 'weblog_geoip_files';
COMMENT ON FUNCTION weblog_ingest.geoip_files IS 'Internal: the rows of geoip_status';

CREATE VIEW weblog_ingest.geoip_status AS SELECT * FROM weblog_ingest.geoip_files();
COMMENT ON VIEW weblog_ingest.geoip_status IS 'The configured GeoIP files and their load errors';

