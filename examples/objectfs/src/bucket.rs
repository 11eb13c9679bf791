//! The requests to the bucket. Each method returns a future that does nothing until it is polled,
//! and that cancels its request when it is dropped.

use std::error::Error;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{
    HttpClient, HttpConnector, HttpRequest, HttpRequestBody, ReqwestConnector,
};
use object_store::list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore};
use object_store::path::Path;
use object_store::signer::{HeaderName, Method, SignedUrlOptions, Signer};
use object_store::{
    ClientOptions, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::io::AsyncWriteExt;
use tokio::runtime::{Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;
use wappa::{Attr, Errno, Failure, FileType, Mount, Result, Start, Timestamp};

/// A larger object is left to `mv`, which can be interrupted.
pub const MAX_COPY_BYTES: u64 = 5 << 30;
const MAX_KEY_BYTES: usize = 1024;
const RETRY_TIME: Duration = Duration::from_secs(60);
/// As long as S3 takes any other signed request.
const SIGNATURE_LIFETIME: Duration = Duration::from_secs(15 * 60);

#[derive(Clone)]
pub struct Bucket {
    pub store: Arc<AmazonS3>,
    client: HttpClient,
    is_anonymous: bool,
    name: Arc<str>,
    /// It is empty, or starts with a slash.
    prefix: Arc<str>,
    runtime: Handle,
}

/// What a path stands for.
#[derive(Clone, Copy)]
pub enum Found {
    Directory,
    File { size: u64, modified: Timestamp },
}

/// A page of a listing, and what asks for the next.
pub type Listing = (Vec<(String, Found)>, Option<String>);

/// Some bytes of an object, and which object that was.
#[derive(Clone)]
pub struct Part {
    pub bytes: Bytes,
    pub version: Version,
}

#[derive(Clone, PartialEq)]
pub struct Version {
    pub size: u64,
    tag: Option<String>,
}

impl Found {
    pub fn attr(self) -> Attr {
        match self {
            Found::Directory => {
                let mut attr = wappa::path::attr(FileType::Directory, 0o755, 0);
                // This tells `find` that the subdirectories are not counted.
                attr.nlink = 1;
                attr
            }
            Found::File { size, modified } => {
                let mut attr = wappa::path::attr(FileType::Regular, 0o644, size);
                [attr.atime, attr.mtime, attr.ctime, attr.btime] = [modified; 4];
                attr
            }
        }
    }

    /// A listing may have fractions of a second, which a request for one object lacks.
    fn of(object: &ObjectMeta) -> Found {
        Found::File {
            size: object.size,
            modified: Timestamp::from_parts(object.last_modified.timestamp(), 0),
        }
    }
}

pub fn errno_of(error: object_store::Error) -> Errno {
    use object_store::Error::*;
    match error {
        NotFound { .. } => Errno::ENOENT,
        Precondition { .. } => Errno::ESTALE,
        PermissionDenied { .. } | Unauthenticated { .. } => Errno::EACCES,
        error => {
            wappa::log::error!("{error}");
            Errno::EIO
        }
    }
}

impl Bucket {
    pub fn connect(mount: &Mount, runtime: &Runtime) -> Result<Bucket, Failure> {
        let refuse = |message: String| Failure::new(Errno::EINVAL, message);
        let source = str::from_utf8(&mount.source).ok().and_then(|it| it.strip_prefix("s3://"));
        let source = source
            .ok_or_else(|| refuse("give the source as s3://BUCKET or s3://BUCKET/PREFIX".into()))?;
        let source = source.trim_end_matches('/');
        let (name, prefix) = source.split_at(source.find('/').unwrap_or(source.len()));

        let retries = RetryConfig { retry_timeout: RETRY_TIME, ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retries);
        let mut options = client_options();
        if let Some(endpoint) = mount.options.get("endpoint") {
            builder = builder.with_endpoint(endpoint);
            options = options.with_allow_http(endpoint.starts_with("http:"));
        }
        if let Some(region) = mount.options.get("region") {
            builder = builder.with_region(region);
        }
        let has_key = builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some();
        let is_anonymous = mount.options.get("anonymous").is_some();
        if is_anonymous {
            // Only the signer gives out an object's URL, and it must not go looking for a key.
            builder = builder.with_access_key_id("none").with_secret_access_key("none");
            builder = builder.with_skip_signature(true);
        } else if !has_key && mount.options.get("role").is_none() {
            return Err(refuse(
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give -o anonymous or -o role"
                    .into(),
            ));
        }
        let client = ReqwestConnector::default().connect(&options);
        let store = builder.with_client_options(options).build();
        let bucket = Bucket {
            store: store.map_err(|error| refuse(error.to_string()))?.into(),
            client: client.map_err(|error| refuse(error.to_string()))?,
            is_anonymous,
            name: name.into(),
            prefix: prefix.into(),
            runtime: runtime.handle().clone(),
        };
        // A successor must start even while the bucket is out of reach.
        if mount.start == Start::Mounting {
            let listed = runtime.block_on(bucket.page("/", None, Some(1)));
            listed.map_err(|error| {
                refuse(format!("cannot list the bucket: {}", last_cause(&error)))
            })?;
        }
        Ok(bucket)
    }

    /// Runs a request on the runtime, which has the threads that its sockets and timers need.
    pub fn run<T, F>(&self, request: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let runtime = self.runtime.clone();
        async move { AbortOnDropHandle::new(runtime.spawn(request)).await.unwrap_or(Err(Errno::EIO)) }
    }

    /// Like [`run`](Self::run), but starts at once.
    pub fn start<T: Send + 'static>(
        &self,
        request: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.runtime.spawn(request)
    }

    pub fn key(&self, path: &str) -> object_store::Result<Path> {
        Ok(Path::parse(format!("{}{path}", self.prefix))?)
    }

    /// Refuses a path that no key can have.
    pub fn check_name(&self, path: &str) -> Result<()> {
        let key = self.key(path).map_err(|_| Errno::EINVAL)?;
        if key.as_ref().len() > MAX_KEY_BYTES { Err(Errno::ENAMETOOLONG) } else { Ok(()) }
    }

    async fn page(
        &self,
        dir: &str,
        page_token: Option<String>,
        max_keys: Option<usize>,
    ) -> object_store::Result<PaginatedListResult> {
        let key = self.key(dir)?;
        let prefix = (!key.is_root()).then(|| format!("{key}/"));
        let options = PaginatedListOptions {
            delimiter: Some("/".into()),
            max_keys,
            page_token,
            ..Default::default()
        };
        self.store.list_paginated(prefix.as_deref(), options).await
    }

    /// If a path is both an object and a prefix of others, the directory counts.
    pub fn find(&self, path: &str) -> impl Future<Output = Result<Found>> + use<> {
        let (bucket, path) = (self.clone(), path.to_owned());
        self.run(async move {
            bucket.check_name(&path).map_err(|_| Errno::ENOENT)?;
            let key = bucket.key(&path).map_err(errno_of)?;
            let (object, below) =
                join(bucket.store.head(&key), bucket.page(&path, None, Some(1))).await;
            let below = below.map_err(errno_of)?.result;
            match below.objects.is_empty() && below.common_prefixes.is_empty() {
                true => object.map(|it| Found::of(&it)).map_err(errno_of),
                false => Ok(Found::Directory),
            }
        })
    }

    pub fn list(
        &self,
        dir: &str,
        page: Option<&str>,
    ) -> impl Future<Output = Result<Listing>> + use<> {
        let (bucket, dir, page) = (self.clone(), dir.to_owned(), page.map(String::from));
        self.run(async move {
            let (own_key, page) =
                (bucket.key(&dir).map_err(errno_of)?, bucket.page(&dir, page, None).await);
            let PaginatedListResult { result, page_token } = page.map_err(errno_of)?;
            let files = result.objects.iter().map(|it| (&it.location, Found::of(it)));
            let all = files.chain(result.common_prefixes.iter().map(|key| (key, Found::Directory)));
            // Some tools mark a directory with an object whose key ends in a slash.
            let entries = all.filter(|(key, _)| **key != own_key);
            Ok((
                entries.filter_map(|(key, it)| Some((key.filename()?.to_owned(), it))).collect(),
                page_token,
            ))
        })
    }

    /// Reads a range, or as much of it as the object has.
    pub async fn get(&self, path: &str, range: Range<u64>) -> Result<Part> {
        let (key, start) = (self.key(path).map_err(errno_of)?, range.start);
        let version = |meta: &ObjectMeta| Version { size: meta.size, tag: meta.e_tag.clone() };
        match self
            .store
            .get_opts(&key, GetOptions { range: Some(range.into()), ..Default::default() })
            .await
        {
            Ok(found) => Ok(Part {
                version: version(&found.meta),
                bytes: found.bytes().await.map_err(errno_of)?,
            }),
            // A range that starts past the end is an error.
            Err(error) => match self.store.head(&key).await {
                Ok(meta) if meta.size <= start => {
                    Ok(Part { bytes: Bytes::new(), version: version(&meta) })
                }
                _ => Err(errno_of(error)),
            },
        }
    }

    pub async fn download(&self, path: &str, to: File) -> Result<()> {
        use futures_util::TryStreamExt;
        let found = self.store.get(&self.key(path).map_err(errno_of)?).await.map_err(errno_of)?;
        let (mut stream, mut to) = (found.into_stream(), tokio::fs::File::from_std(to));
        while let Some(bytes) = stream.try_next().await.map_err(errno_of)? {
            to.write_all(&bytes).await?;
        }
        Ok(to.flush().await?)
    }

    /// How a request to copy an object names it.
    pub fn copy_source(&self, key: &Path) -> String {
        const ESCAPED: &AsciiSet =
            &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
        utf8_percent_encode(&format!("{}/{key}", self.name), ESCAPED).to_string()
    }

    /// Sends, once, a request that `object_store` lacks. It gives the body of the answer or the
    /// refusal, or `None` if the request may yet take effect.
    pub async fn send(
        &self,
        method: Method,
        key: &Path,
        query: &[(&str, &str)],
        headers: &[(&'static str, String)],
    ) -> Result<Option<Result<String>>> {
        let mut options = SignedUrlOptions::new().with_query(query.iter().copied());
        for (name, value) in headers {
            let value = value.parse().map_err(|_| Errno::EIO)?;
            options = options.with_signed_header(HeaderName::from_static(name), value);
        }
        let url = self.store.signed_url_opts(method.clone(), key, SIGNATURE_LIFETIME, &options);
        let mut url = url.await.map_err(errno_of)?;
        if self.is_anonymous {
            url.query_pairs_mut().clear().extend_pairs(query);
        }
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.uri_mut() = url.as_str().parse().map_err(|_| Errno::EIO)?;
        *request.headers_mut() = options.signed_headers;
        request.headers_mut().insert("content-length", 0.into());
        *request.method_mut() = method.clone();
        let Ok(response) = self.client.execute(request).await else {
            wappa::log::error!("{method} {key} got no answer");
            return Ok(None);
        };
        let (status, body) = (response.status(), response.into_body().bytes().await);
        Ok(match status.as_u16() {
            200..300 => Some(Ok(String::from_utf8_lossy(&body.unwrap_or_default()).into())),
            401 | 403 => Some(Err(Errno::EACCES)),
            404 => Some(Err(Errno::ENOENT)),
            409 | 412 => Some(Err(Errno::ESTALE)),
            other => {
                wappa::log::error!("{method} {key} got the status {status}");
                (!matches!(other, 408 | 429 | 500 | 502..)).then_some(Err(Errno::EIO))
            }
        })
    }
}

/// Those that `AmazonS3Builder::from_env` takes, and does not give out.
fn client_options() -> ClientOptions {
    let given = std::env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str().filter(|it| it.starts_with("AWS_"))?.to_ascii_lowercase();
        let AmazonS3ConfigKey::Client(key) = name.parse().ok()? else { return None };
        Some((key, value.into_string().ok()?))
    });
    given.fold(ClientOptions::new(), |options, (key, value)| options.with_config(key, value))
}

fn last_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, last_cause)
}
