//! Where a process listens, and which addresses it gives to others.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use super::{interfaces, socket};
use crate::config::{AddressExchange, Advertise, HostPort, Root, StartupPlan};
use crate::error::{Error, Result, Role, bail};

const EVERYWHERE: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

pub(crate) struct Listeners<'a> {
    plan: &'a StartupPlan,
    interfaces: Vec<IpAddr>,
    open: Vec<(SocketAddr, TcpListener)>,
}

impl<'a> Listeners<'a> {
    pub fn new(plan: &'a StartupPlan) -> Result<Listeners<'a>> {
        Ok(Listeners { plan, interfaces: interfaces::chosen(&plan.advertise)?, open: Vec::new() })
    }

    /// Listens where the coordinator is looked for.
    pub fn open_root(&mut self, role: Role) -> Result<SocketAddr> {
        match (&self.plan.root, self.interfaces.first()) {
            // ps-lite's scheduler listens everywhere, so its address may be a forwarded one.
            (Root::Address(address), _) => {
                self.open_named(address, EVERYWHERE, role == Role::Scheduler)
            }
            (Root::AddressExchange(_), Some(&ip)) => self.open_free(ip),
            (Root::AddressExchange(AddressExchange::Private { .. }), _) => {
                self.open_free(Ipv4Addr::LOCALHOST.into())
            }
            // Every worker has reached PyTorch's store, so the job's interface is the store's.
            (Root::AddressExchange(AddressExchange::Store { host: Some(host), .. }), _) => {
                let ips = socket::resolve(host, 0).into_iter().flatten().map(|at| at.ip());
                let opened =
                    ips.filter(|ip| !ip.is_loopback()).find_map(|ip| self.open_free(ip).ok());
                opened.map_or_else(|| self.open_free(EVERYWHERE), Ok)
            }
            // Nothing says from where the others will call.
            (Root::AddressExchange(_), None) => self.open_free(EVERYWHERE),
            (Root::Invitation(_), _) => {
                bail!(
                    Config,
                    "an invitation leads to a running job, and cannot start one; set root"
                )
            }
        }
    }

    /// Listens for workers, and returns the addresses to give them. `routed` is this host's end of
    /// its connection to the coordinator, unless it is the coordinator.
    pub fn open_for_lanes(&mut self, routed: Option<IpAddr>) -> Result<Vec<SocketAddr>> {
        let address = match (&self.plan.advertise, routed) {
            (Advertise::Interfaces(_), _) => {
                return self.interfaces.clone().into_iter().map(|ip| self.open_free(ip)).collect();
            }
            (Advertise::Listed(listed), Some(routed)) => {
                match self.open_named(listed, routed, false)? {
                    bound if bound.ip().is_unspecified() => SocketAddr::new(routed, bound.port()),
                    bound => bound,
                }
            }
            (Advertise::NodeHost(host), Some(routed)) => {
                let named = HostPort { host: host.clone(), port: 0, setting: "DMLC_NODE_HOST" };
                let ip = resolve(&named)?.first().map(SocketAddr::ip);
                let ip = ip.filter(|&ip| !is_loopback_only_here(host, ip)).unwrap_or(routed);
                SocketAddr::new(ip, self.open_named(&named, routed, true)?.port())
            }
            (_, Some(routed)) => self.open_free(routed)?,
            (_, None) => self.first()?,
        };
        Ok(vec![address])
    }

    /// The first listener's address, and all listeners.
    pub fn finish(self) -> Result<(SocketAddr, Vec<TcpListener>)> {
        Ok((self.first()?, self.open.into_iter().map(|(_, listener)| listener).collect()))
    }

    fn first(&self) -> Result<SocketAddr> {
        let Some(&(address, _)) = self.open.first() else { bail!(Io, "nothing is listening") };
        Ok(address)
    }

    fn open(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let listener = socket::bind(address)?;
        let address = listener.local_addr()?;
        self.open.push((address, listener));
        Ok(address)
    }

    fn open_free(&mut self, ip: IpAddr) -> Result<SocketAddr> {
        self.open((ip, 0).into()).map_err(|error| Error::io(format!("listen at {ip}"), error))
    }

    /// Listens at `outside` instead where the name is loopback only on this host. With `forwarded`,
    /// an address that is not this host's is taken to lead here all the same, on any interface.
    fn open_named(
        &mut self,
        named: &HostPort,
        outside: IpAddr,
        forwarded: bool,
    ) -> Result<SocketAddr> {
        let HostPort { host, port, setting } = named;
        let [outside, everywhere] = [outside, EVERYWHERE].map(|ip| SocketAddr::new(ip, *port));
        let widen =
            |at: SocketAddr| if is_loopback_only_here(host, at.ip()) { outside } else { at };
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for address in resolve(named)?.into_iter().map(widen).chain(forwarded.then_some(everywhere))
        {
            match self.open(address) {
                Ok(address) => return Ok(address),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => bail!(
                    Config,
                    "cannot listen at {named}: the port is in use; choose another with {setting}"
                ),
                Err(error) => failure = error,
            }
        }
        bail!(
            Config,
            "cannot listen at {named}: {failure}; {setting} must give an address of this host, and \
             a port that this user may open"
        )
    }
}

/// Debian and others map a host's own name to loopback, while other hosts get its real address.
fn is_loopback_only_here(host: &str, resolved: IpAddr) -> bool {
    resolved.is_loopback() && !HostPort::is_loopback(host)
}

fn resolve(HostPort { host, port, setting }: &HostPort) -> Result<Vec<SocketAddr>> {
    socket::resolve(host, *port)
        .or_else(|error| bail!(Config, "cannot find the host {host:?} of {setting}: {error}"))
}
