SELECT written, weblog_ingest.client_address(written)
FROM unnest(ARRAY['192.0.2.1:80', '[2001:db8::1]:443', '::ffff:192.0.2.1', ' 192.0.2.1, 10.0.0.1',
                  'for=192.0.2.1;proto=http', '192.0.513', '-']) AS written;

SET weblog_ingest.geoip_database = 'off';
SELECT get_location('192.0.2.1') IS NULL AS is_null, weblog_ingest.geoip('192.0.2.1') IS NULL AS is_null;

SET weblog_ingest.geoip_database = '/no/such/file.mmdb';
SELECT get_location('192.0.2.1');
SELECT * FROM weblog_ingest.geoip_status;
