import java.io.File;
import org.apache.zookeeper.server.ZKDatabase;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/**
 * Sets a node's next sequence number in the data directory of a stopped server.
 * Arguments: DATA_DIRECTORY NODE_PATH SEQUENCE_NUMBER.
 */
public class SetSequenceNumber {
    public static void main(String[] args) throws Exception {
        File dataDirectory = new File(args[0]);
        FileTxnSnapLog snapshotLog = new FileTxnSnapLog(dataDirectory, dataDirectory);
        ZKDatabase database = new ZKDatabase(snapshotLog);
        long zxid = database.loadDataBase();
        database.getDataTree().setCversionPzxid(args[1], Integer.parseInt(args[2]), zxid);
        snapshotLog.save(database.getDataTree(), database.getSessionWithTimeOuts(), true);
    }
}
