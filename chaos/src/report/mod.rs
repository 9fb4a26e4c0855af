//! The report of a run, in three formats: text, JSON and HTML.
//!
//! The `rename` attributes define the names in `report.json`, which are a stable format.

mod columns;
mod environment;
mod html;
mod outcome;
mod summary;
mod text;
mod timeline;
mod trial;

pub(crate) use self::{
    html::render_html,
    summary::Report,
    text::{render_text, render_trial_text},
    trial::TrialReport,
};
