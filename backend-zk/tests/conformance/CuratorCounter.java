import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryNTimes;

/**
 * Increments a counter in a file while holding Curator's mutex.
 * Arguments: SERVER LOCK_PATH COUNTER_FILE INCREMENT_COUNT.
 */
public class CuratorCounter {
    public static void main(String[] args) throws Exception {
        Path counterFile = Path.of(args[2]);
        try (CuratorFramework client = CuratorFrameworkFactory.newClient(args[0], new RetryNTimes(5, 100))) {
            client.start();
            InterProcessMutex mutex = new InterProcessMutex(client, args[1]);
            for (int remaining = Integer.parseInt(args[3]); remaining > 0; remaining--) {
                mutex.acquire();
                try {
                    int count = Integer.parseInt(Files.readString(counterFile).split(" ")[0]);
                    Thread.sleep(2);
                    Files.writeString(counterFile, (count + 1) + " curator");
                } finally {
                    mutex.release();
                }
            }
        }
    }
}
