import static java.nio.file.StandardOpenOption.*;

import java.nio.ByteBuffer;
import java.nio.channels.*;
import java.nio.file.*;
import java.util.stream.IntStream;

/** Java's NIO: channels, mappings, locks, walks and watches. */
class Channels {
    public static void main(String[] arguments) throws Exception {
        Path dir = Files.createDirectories(Path.of("a/b")), data = dir.resolve("data");
        IntStream.range(0, 500).parallel().forEach(number -> {
            try {
                Files.writeString(dir.resolve("f" + number), "x".repeat(number));
            } catch (Exception error) {
                throw new RuntimeException(error);
            }
        });
        try (var channel = FileChannel.open(data, CREATE, READ, WRITE);
                var copy = FileChannel.open(Path.of("copy"), CREATE, WRITE)) {
            channel.write(ByteBuffer.wrap("0123456789".getBytes()), 5);
            channel.force(true);
            channel.map(FileChannel.MapMode.READ_WRITE, 0, 5).put("mapit".getBytes());
            System.out.println(channel.tryLock() != null);
            channel.transferTo(0, 15, copy);
        }
        System.out.println(Files.readString(Path.of("copy")));
        System.out.println(Files.walk(dir).filter(Files::isRegularFile).mapToLong(it -> it.toFile().length()).sum());
        try (var watcher = dir.getFileSystem().newWatchService()) {
            dir.register(watcher, StandardWatchEventKinds.ENTRY_CREATE);
            Files.move(data, dir.resolve("moved"), StandardCopyOption.ATOMIC_MOVE);
            System.out.println(watcher.take().pollEvents().get(0).context());
        }
        System.out.println(new ProcessBuilder("test", "-s", "copy").start().waitFor());
    }
}
