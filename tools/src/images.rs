//! Pictures in a form that every provider takes. They are judged by content, never by file name.

use std::io::{Cursor, Read};

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use crate::Content;

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_SIDE: u32 = 2000;
/// Under 5 MB once it is in base64.
const MAX_SENT_BYTES: usize = 3_500_000;
const JPEG_QUALITY: u8 = 80;

/// Why a picture cannot be shown.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ImageError {
    #[error("it is an image of more than 64 MiB; shrink it first")]
    TooLarge,
    #[error("it is an image that cannot be decoded ({0})")]
    Damaged(#[from] image::ImageError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// Whether a file that begins with `start` is a picture of a kind that [`fit`] takes.
pub fn is_image(start: &[u8]) -> bool {
    // Text can begin with "BM" or "GIF89a" too.
    image::guess_format(start).is_ok_and(|format| format.reading_enabled())
        && start[..start.len().min(1024)].contains(&0)
}

/// The picture as it is if that will do, and else shrunk or converted.
pub fn fit(file: impl Read) -> Result<Content, ImageError> {
    let mut bytes = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(ImageError::TooLarge);
    }
    let mut format = image::guess_format(&bytes)?;
    let reader = || ImageReader::with_format(Cursor::new(&bytes), format);
    let mut picture = reader().decode()?;
    let oversized = picture.width().max(picture.height()) > MAX_SIDE;
    if oversized || bytes.len() > MAX_SENT_BYTES || format == ImageFormat::Bmp {
        let orientation = reader().into_decoder()?.orientation()?;
        picture.apply_orientation(orientation);
        (format, bytes) = encode(if oversized { picture.thumbnail(MAX_SIDE, MAX_SIDE) } else { picture }, format)?;
    }
    Ok(Content::Image { mime: format.to_mime_type().into(), data: bytes.into() })
}

fn encode(mut picture: DynamicImage, was: ImageFormat) -> Result<(ImageFormat, Vec<u8>), ImageError> {
    let mut bytes = Vec::new();
    if was != ImageFormat::Jpeg {
        picture.write_to(&mut Cursor::new(&mut bytes), ImageFormat::Png)?;
        if bytes.len() <= MAX_SENT_BYTES {
            return Ok((ImageFormat::Png, bytes));
        }
    }
    loop {
        bytes.clear();
        picture.to_rgb8().write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY))?;
        if bytes.len() <= MAX_SENT_BYTES {
            return Ok((ImageFormat::Jpeg, bytes));
        }
        picture = picture.thumbnail(picture.width() * 3 / 4, picture.height() * 3 / 4);
    }
}
