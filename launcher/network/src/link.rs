//! One guest's way out. It goes when the guest's namespace does, so there is nothing to undo.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use aenv_envd_control::HOST_ADDRESS;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::{Error, Namespace, Policy, Result, Uplink, blocking, dns, during, gate, rules};

/// The guest's end of the veth pair.
pub const UPLINK: &str = "uplink";
/// Both ends have this address and no ARP, so each sends to its own and reaches the other.
const ENDS: &str = "address 06:ae:f0:00:00:00";
const NAME_ATTEMPTS: usize = 1 << 16;

/// What the services on a guest's link need to know.
#[derive(Clone)]
pub(crate) struct Context {
    pub uplink: Arc<Uplink>,
    pub policy: watch::Receiver<Policy>,
}

/// Dropping it ends DNS and the gate. Packets go on under the last policy.
pub struct Link {
    namespace: Arc<Namespace>,
    uplink: Option<Arc<Uplink>>,
    policy: watch::Sender<Policy>,
    /// Bytes a second, each way.
    rate: Option<NonZeroU64>,
    _services: JoinSet<()>,
}

impl Link {
    /// Connects a guest's namespace, which an earlier server may have done already. Until the policy is in
    /// force, the guest's packets are dropped. With no uplink, they are then refused.
    pub async fn open(
        namespace: Arc<Namespace>,
        uplink: Option<Arc<Uplink>>,
        policy: Policy,
        rate: Option<NonZeroU64>,
    ) -> Result<Self> {
        let (policy, mut services) = (watch::Sender::new(policy), JoinSet::new());
        let exists = namespace.visit(|| Ok(nix::net::if_::if_nametoindex(UPLINK).is_ok()));
        let exists = exists.map_err(during("look into a guest's namespace"))?;
        if let Some(uplink) = &uplink {
            let context = Context { uplink: uplink.clone(), policy: policy.subscribe() };
            serve(&namespace, &context, &mut services).map_err(during("listen on a guest's link"))?;
        }
        let link = Self { namespace, uplink, policy, rate, _services: services };
        let (namespace, policy) = (link.namespace.clone(), link.policy.borrow().clone());
        match link.uplink.clone() {
            Some(uplink) if !exists => {
                let wire = async {
                    let _turn = uplink.changes.acquire().await;
                    let uplink = uplink.clone();
                    blocking(move || wire(&namespace, &uplink)).await
                };
                let (wired, enforced) = tokio::join!(wire, link.enforce(policy));
                wired.and(enforced)?;
            }
            Some(_) => link.enforce(policy).await?,
            None if exists => {
                drop(blocking(move || namespace.run("ip", &["link", "del", UPLINK], "")).await?)
            }
            None => {}
        }
        link.namespace.forward_packets()?;
        Ok(link)
    }

    /// Gives a link that was opened ahead of its guest that guest's terms. If they are the same, it runs nothing.
    pub async fn adapted(mut self, policy: &Policy, rate: Option<NonZeroU64>) -> Result<Self> {
        if *self.policy.borrow() != *policy || self.rate != rate {
            self.rate = rate;
            self.enforce(policy.clone()).await?;
        }
        Ok(self)
    }

    /// After an error the earlier policy is still in force.
    pub async fn enforce(&self, policy: Policy) -> Result<()> {
        if let Some(uplink) = &self.uplink {
            let (namespace, script) =
                (self.namespace.clone(), rules::of_guest(&policy, &uplink.openings, self.rate));
            let _turn = uplink.changes.acquire().await;
            blocking(move || namespace.run("nft", &["-f", "-"], &script)).await?;
        }
        self.policy.send_replace(policy);
        Ok(())
    }
}

fn wire(namespace: &Namespace, uplink: &Uplink) -> Result<()> {
    let mut attempts = 0;
    let address = loop {
        let (name, address) = uplink.next_link();
        let peer = format!("peer name {UPLINK} {ENDS} netns {}", namespace.path());
        let script = format!(
            "link add {name} {ENDS} type veth {peer}\nlink set {name} arp off addrgenmode none\n\
             link set {name} up\nroute replace {address} dev {name}\n"
        );
        attempts += 1;
        match uplink.namespace.run("ip", &["-batch", "-"], &script) {
            Err(Error::Program { complaint, .. })
                if complaint.contains("exists") && attempts < NAME_ATTEMPTS => {}
            outcome => break outcome.map(|_| address)?,
        }
    };
    let script = format!(
        "link set {UPLINK} arp off addrgenmode none\naddress add {address}/32 dev {UPLINK}\n\
         link set {UPLINK} up\nroute add default dev {UPLINK}\n"
    );
    namespace.run("ip", &["-batch", "-"], &script).map(drop)
}

fn serve(namespace: &Namespace, context: &Context, services: &mut JoinSet<()>) -> io::Result<()> {
    let listen = |port| {
        let listener = namespace.visit(|| std::net::TcpListener::bind((HOST_ADDRESS, port)))?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    };
    let datagrams = namespace.visit(|| std::net::UdpSocket::bind((HOST_ADDRESS, dns::PORT)))?;
    datagrams.set_nonblocking(true)?;
    services.spawn(dns::serve_datagrams(UdpSocket::from_std(datagrams)?, context.clone()));
    services.spawn(accept(listen(dns::PORT)?, dns::MAX_QUESTIONS, context.clone(), dns::serve_stream));
    for port in gate::PORTS {
        services.spawn(accept(listen(port)?, gate::MAX_CONNECTIONS, context.clone(), gate::serve));
    }
    Ok(())
}

/// Connections past the limit wait in the kernel's queue, where they cost the server nothing.
async fn accept<F>(listener: TcpListener, limit: usize, context: Context, serve: fn(TcpStream, Context) -> F)
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if open.len() < limit => match accepted {
                Ok((stream, _)) => drop(open.spawn(serve(stream, context.clone()))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
            Some(_) = open.join_next() => {}
        }
    }
}
