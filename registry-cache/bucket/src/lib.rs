//! Creates and checks the S3 bucket.
