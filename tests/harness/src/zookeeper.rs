//! A single ZooKeeper server.

use std::env;
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::process::{Process, free_port};

const DEBIAN_JAR: &str = "/usr/share/java/zookeeper.jar";

/// A ZooKeeper from Debian's `zookeeper` package, or from the class path in `$GEMINGA_ZOOKEEPER`.
pub struct ZooKeeper {
    /// Its client port.
    pub port: u16,
    process: Process,
}

impl ZooKeeper {
    /// The `user:password` that it accepts over SASL. Logging in is optional.
    pub const SASL: &str = "tester:loopback";

    /// Starts one with its data and log in `folder`.
    pub async fn start(folder: &Path) -> Result<Self> {
        let class_path = env::var_os("GEMINGA_ZOOKEEPER");
        ensure!(
            class_path.is_some() || Path::new(DEBIAN_JAR).exists(),
            "ZooKeeper is missing: install Debian's zookeeper package, or set GEMINGA_ZOOKEEPER to its class path"
        );
        fs::create_dir_all(folder)?;
        let port = free_port()?;
        let config = folder.join("zoo.cfg");
        let jaas = folder.join("jaas.conf");
        // A short tick makes sessions expire on time.
        let settings = format!(
            "tickTime=200\nmaxSessionTimeout=60000\nmaxClientCnxns=0\ndataDir=data\npreAllocSize=4096\n\
             clientPort={port}\nclientPortAddress=127.0.0.1\nadmin.enableServer=false\n\
             authProvider.1=org.apache.zookeeper.server.auth.SASLAuthenticationProvider\n"
        );
        fs::write(config, settings)?;
        let module = "org.apache.zookeeper.server.auth.DigestLoginModule";
        fs::write(jaas, format!("Server {{ {module} required user_tester=\"loopback\"; }};\n"))?;

        let mut command = Command::new("java");
        command.current_dir(folder).args([
            "-Xmx256m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-XX:-UsePerfData",
        ]);
        command.arg("-Djava.security.auth.login.config=jaas.conf").arg("-cp");
        command.arg(class_path.unwrap_or(format!("{DEBIAN_JAR}:/usr/share/java/slf4j-simple.jar").into()));
        command.args(["org.apache.zookeeper.server.ZooKeeperServerMain", "zoo.cfg"]);
        let mut server = Self { port, process: Process::new(command, folder.join("zookeeper.log")) };
        server.restart().await?;
        Ok(server)
    }

    /// Kills it with SIGKILL.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills it if it runs, and starts it on the same port and data.
    pub async fn restart(&mut self) -> Result<()> {
        let port = self.port;
        self.process.start(|| async move { last_transaction(port).await.is_ok() }).await
    }

    /// How many write requests it has had, failed ones included.
    pub async fn writes(&self) -> Result<u64> {
        last_transaction(self.port).await
    }
}

async fn last_transaction(port: u16) -> Result<u64> {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    let mut report = String::new();
    socket.write_all(b"srvr").await?;
    socket.read_to_string(&mut report).await?;
    let zxid = report.lines().find_map(|line| line.strip_prefix("Zxid: 0x")).context("ZooKeeper is not serving")?;
    Ok(u64::from_str_radix(zxid, 16)?)
}
