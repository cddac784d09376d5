import com.maxmind.db.CHMCache;
import com.maxmind.db.Reader;
import java.io.File;
import java.net.InetAddress;
import java.util.HashMap;
import java.util.Map;
import org.apache.flink.table.data.StringData;
import org.apache.flink.table.annotation.DataTypeHint;
import org.apache.flink.table.functions.FunctionContext;
import org.apache.flink.table.functions.ScalarFunction;

/** get_location for tuned Flink: cached by address, and kept in Flink's internal string type. */
public class GetLocation extends ScalarFunction {
    private transient Reader reader;
    private transient Map<String, StringData> cache;

    @Override
    public void open(FunctionContext context) throws Exception {
        reader = new Reader(new File(System.getenv("GEOIP_FILE")), new CHMCache());
        cache = new HashMap<>(1 << 19);
    }

    public @DataTypeHint(value = "STRING", bridgedTo = StringData.class) StringData eval(String ip)
            throws Exception {
        StringData location = cache.get(ip);
        if (location == null) {
            location = StringData.fromString(formatLocation(reader.get(InetAddress.getByName(ip), Map.class)));
            cache.put(ip, location);
        }
        return location;
    }

    private static String formatLocation(Map<?, ?> record) {
        if (record == null) {
            return "{}";
        }
        return "{\"country\": \"" + escapeJson(record.get("country_code")) + "\", \"state\": \""
                + escapeJson(record.get("state1")) + "\", \"city\": \"" + escapeJson(record.get("city")) + "\"}";
    }

    private static String escapeJson(Object value) {
        StringBuilder text = new StringBuilder();
        for (char c : value.toString().toCharArray()) {
            if (c > 126) {
                text.append("\\u").append(Integer.toHexString(0x10000 | c), 1, 5);
            } else {
                text.append(c == '"' || c == '\\' ? "\\" : "").append(c);
            }
        }
        return text.toString();
    }
}
