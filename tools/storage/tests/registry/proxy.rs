//! An HTTP server for one request a connection, whose handler can pass requests on to another.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use parking_lot::Mutex;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    /// With names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.retain(|(other, _)| other != name);
        self
    }

    /// The whole answer of `host`, as it came.
    pub fn forward(&self, host: &str) -> Vec<u8> {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("{} {} HTTP/1.0\r\n{headers}\r\n", self.method, self.target);
        let (mut stream, mut answer) = (TcpStream::connect(host).unwrap(), Vec::new());
        stream.write_all(&[head.as_bytes(), &self.body].concat()).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        answer
    }

    fn read(stream: &TcpStream) -> io::Result<Self> {
        let mut input = BufReader::new(stream);
        let lines =
            input.by_ref().lines().take_while(|line| line.as_ref().is_ok_and(|line| !line.is_empty()));
        let lines = lines.collect::<io::Result<Vec<_>>>()?;
        let first: Vec<_> = lines.first().map_or(Vec::new(), |line| line.split(' ').collect());
        let [method, target, _] = first[..] else { return Err(io::ErrorKind::InvalidData.into()) };
        let headers = lines.iter().filter_map(|line| line.split_once(": "));
        let headers = headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect();
        let mut request = Self { method: method.into(), target: target.into(), headers, body: Vec::new() };
        request.body.resize(request.header("content-length").map_or(0, |length| length.parse().unwrap()), 0);
        input.read_exact(&mut request.body).map(|()| request)
    }
}

/// `head` is the status, and then any headers, each after `\r\n`.
pub fn answer(head: &str, body: &str) -> Vec<u8> {
    format!("HTTP/1.0 {head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into_bytes()
}

/// Written aside, so that a client that is slow to read holds up no other.
pub fn reply(mut client: TcpStream, answer: Vec<u8>) {
    thread::spawn(move || client.write_all(&answer));
}

/// Grants a `CONNECT`, and passes bytes both ways until each side has closed.
pub fn tunnel(mut client: TcpStream, server: TcpStream) {
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
    for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
        thread::spawn(move || {
            _ = io::copy(&mut from, &mut to);
            to.shutdown(Shutdown::Write)
        });
    }
}

pub struct Proxy {
    pub host: String,
    seen: Arc<Mutex<Vec<Request>>>,
    stopped: Arc<AtomicBool>,
}

impl Proxy {
    pub fn new(mut handle: impl FnMut(Request) -> Vec<u8> + Send + 'static) -> Self {
        Self::with_streams(move |request, client| reply(client, handle(request)))
    }

    /// The handler answers by itself.
    pub fn with_streams(mut handle: impl FnMut(Request, TcpStream) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            host: listener.local_addr().unwrap().to_string(),
            seen: Arc::default(),
            stopped: Arc::default(),
        };
        let (seen, stopped) = (proxy.seen.clone(), proxy.stopped.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                if let Ok(request) = Request::read(&stream) {
                    seen.lock().push(request.clone());
                    handle(request, stream);
                }
            }
        });
        proxy
    }

    /// One that only watches.
    pub fn to(host: &str) -> Self {
        let host = host.to_owned();
        Self::new(move |request| request.forward(&host))
    }

    /// The requests so far that have `part` in their target.
    pub fn seen(&self, part: &str) -> Vec<Request> {
        self.seen.lock().iter().filter(|request| request.target.contains(part)).cloned().collect()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        _ = TcpStream::connect(&self.host);
    }
}
