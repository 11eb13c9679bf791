//! An S3 server on loopback, which is SeaweedFS, and the way to it for its clients.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::program;

pub const BUCKET: &str = "bench";
pub const REGION: &str = "us-east-1";

const DELAY: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(100);
/// With the usual 128, a burst of connections would wait a second for a retransmission.
const BACKLOG: i32 = 4096;

/// The parts of SeaweedFS. Each has one port for HTTP and one for gRPC.
const PARTS: [&str; 4] = ["master", "volume", "filer", "s3"];

pub struct Store {
    server: Child,
    dir: TempDir,
    key: String,
    grpc_ports: [u16; 4],
    filer: SocketAddr,
    s3: SocketAddr,
    delayed_s3: SocketAddr,
}

impl Store {
    /// Starts a server with a bucket.
    pub fn start() -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("wappa-bench.").tempdir()?;
        // Or else the machine's own configuration could name a database that is in use.
        fs::write(dir.path().join("filer.toml"), "[leveldb2]\nenabled = true\ndir = 'filer'\n")?;
        // Or else it would make six more volumes in the background.
        fs::write(dir.path().join("master.toml"), "[master.volume_growth]\ncopy_1 = 1\n")?;
        let reserved = (0..2 * PARTS.len()).map(|_| listen()).collect::<io::Result<Vec<_>>>()?;
        let free = reserved.iter().map(TcpListener::local_addr).collect::<io::Result<Vec<_>>>()?;
        let (http, grpc_ports) = (&free[..4], [4, 5, 6, 7].map(|index| free[index].port()));
        let (filer, s3) = (http[2], http[3]);
        let (delayed_s3, key) = (delay(s3)?, format!("{:032x}", fastrand::u128(..)));

        let mut weed = program::command("weed")?;
        isolate(&mut weed, &key).env("HOME", dir.path()).current_dir(&dir);
        weed.args(["-logtostderr", "server", "-s3", "-dir=.", "-master.telemetry=false"]);
        weed.args(["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"]);
        weed.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        for ((part, http), grpc) in PARTS.iter().zip(http).zip(grpc_ports) {
            weed.arg(format!("-{part}.port={}", http.port()));
            weed.arg(format!("-{part}.port.grpc={grpc}"));
        }
        weed.stdin(Stdio::null()).stdout(Stdio::null());
        weed.stderr(File::create(dir.path().join("log"))?);
        drop(reserved);
        let server = weed.spawn().context("cannot run weed")?;
        let mut store = Self { server, dir, key, grpc_ports, filer, s3, delayed_s3 };
        store.make_bucket().map(|()| store)
    }

    fn make_bucket(&mut self) -> Result<()> {
        let started = Instant::now();
        while TcpStream::connect(self.s3).is_err() {
            if self.server.try_wait()?.is_some() || started.elapsed() > TIMEOUT {
                let log = fs::read_to_string(self.dir.path().join("log"))?;
                bail!("weed did not start: {}", log.lines().last().unwrap_or("its log is empty"));
            }
            thread::sleep(RETRY);
        }
        program::run(&mut self.rclone("mkdir", false)?).map(drop)
    }

    /// Waits until objects that are not empty can be uploaded.
    ///
    /// The first one makes a volume, and a server that has one refuses data until it is 15 seconds old.
    pub fn await_volume(&self) -> Result<()> {
        let started = Instant::now();
        for key in ["first", "second"] {
            while let Err(error) = self.uploader()?.put(key, 1, |mut to| Ok(to.write_all(b"1")?)) {
                ensure!(started.elapsed() < TIMEOUT, error);
                thread::sleep(RETRY);
            }
        }
        Ok(())
    }

    pub fn endpoint(&self, is_delayed: bool) -> String {
        format!("http://{}", if is_delayed { self.delayed_s3 } else { self.s3 })
    }

    /// Gives `client` the keys to this server, and nothing that leads to another.
    pub fn admit(&self, client: &mut Command) {
        isolate(client, &self.key);
    }

    /// An `rclone` that does `action` on the bucket.
    pub fn rclone(&self, action: &str, is_delayed: bool) -> Result<Command> {
        let mut rclone = program::command("rclone")?;
        self.admit(&mut rclone);
        rclone.env("RCLONE_S3_ACCESS_KEY_ID", &self.key);
        rclone.env("RCLONE_S3_SECRET_ACCESS_KEY", &self.key);
        rclone.args([action, &format!(":s3:{BUCKET}"), "--config=/dev/null", "--quiet"]);
        rclone.args(["--s3-provider=SeaweedFS", "--s3-region", REGION]);
        rclone.args(["--s3-endpoint", &self.endpoint(is_delayed)]);
        Ok(rclone)
    }

    pub fn uploader(&self) -> Result<Uploader> {
        let stream = TcpStream::connect(self.filer).context("cannot reach weed")?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(Uploader(BufReader::new(stream)))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // An orderly end takes many seconds, and nothing in the store is wanted.
        let _ = self.server.kill();
        let _ = self.server.wait();
        // No option moves these.
        for (part, port) in PARTS.iter().zip(self.grpc_ports) {
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{port}.sock"));
        }
    }
}

/// Makes objects through SeaweedFS's own interface, which is several times as fast as S3's.
pub struct Uploader(BufReader<TcpStream>);

impl Uploader {
    /// `write` must send `bytes`.
    pub fn put(
        &mut self,
        key: &str,
        bytes: u64,
        write: impl FnOnce(&TcpStream) -> Result<()>,
    ) -> Result<()> {
        let head = format!(
            "PUT /buckets/{BUCKET}/{key} HTTP/1.1\r\nHost: weed\r\nContent-Length: {bytes}\r\n\r\n"
        );
        self.0.get_ref().write_all(head.as_bytes())?;
        write(self.0.get_ref())?;

        let mut lines = self.0.by_ref().lines();
        let (status, mut length) = (lines.next().context("weed has hung up")??, 0);
        while let Some(line) = lines.next().transpose()?.filter(|line| !line.is_empty()) {
            length = line.strip_prefix("Content-Length: ").map_or(Ok(length), str::parse)?;
        }
        let mut answer = String::new();
        self.0.by_ref().take(length).read_to_string(&mut answer)?;
        ensure!(status.starts_with("HTTP/1.1 2"), "weed refused {key}: {status} {answer}");
        Ok(())
    }
}

/// Takes away the user's accounts and proxies. With keys, no client asks a metadata service for any.
fn isolate<'a>(command: &'a mut Command, key: &str) -> &'a mut Command {
    for (name, _) in env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        let is_setting = ["AWS_", "RCLONE_", "WEED_"].iter().any(|it| upper.starts_with(it));
        if is_setting || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command.env("AWS_ACCESS_KEY_ID", key).env("AWS_SECRET_ACCESS_KEY", key);
    command.env("AWS_EC2_METADATA_DISABLED", "true")
}

fn listen() -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
}

/// An address that leads to `server` and holds each request back, until this process ends.
fn delay(server: SocketAddr) -> Result<SocketAddr> {
    let listener = listen()?;
    rustix::net::listen(&listener, BACKLOG)?;
    let address = listener.local_addr()?;
    thread::spawn(move || {
        while let Ok((client, _)) = listener.accept() {
            // A failure closes the connection, so the client reports it.
            thread::spawn(move || relay(&client, &TcpStream::connect(server)?));
        }
    });
    Ok(address)
}

fn relay(client: &TcpStream, server: &TcpStream) -> io::Result<()> {
    let forward = |mut from: &TcpStream, mut to: &TcpStream, delay| {
        // A request without a body arrives in one piece, and so is delayed once.
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            thread::sleep(delay);
            if to.write_all(&buffer[..len]).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Write)
    };
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    thread::scope(|scope| {
        scope.spawn(|| forward(server, client, Duration::ZERO));
        forward(client, server, DELAY)
    })
}
