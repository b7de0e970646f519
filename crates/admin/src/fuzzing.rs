//! An entry for fuzz targets. It is no part of the API.

use settings::Settings;

use crate::json::{self, Json};
use crate::{body, routes};

/// Measures `bytes` as the gate measures a body, and then reads it in every shape that a route takes.
pub fn read_body(bytes: &[u8]) {
    if let Ok(text) = body::text_of(bytes)
        && json::measure(text).is_ok()
    {
        routes::read_in_every_shape(Json::trusted(text), &Settings::default());
    }
}
