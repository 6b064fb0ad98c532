//! The methods of a builder that only store their argument.

/// For each `method: Argument => field;`, writes `pub fn method(self, Argument) -> Self`. The field may lie deeper, as
/// in `options.ranks`, and may be an `Option` of the argument.
macro_rules! setters {
    ($($(#[$doc:meta])+ $method:ident: $argument:ty => $($field:tt).+;)+) => {$(
        $(#[$doc])+
        #[must_use = "the option is set on the value that is returned"]
        pub fn $method(mut self, $method: $argument) -> Self {
            self.$($field).+ = $method.into();
            self
        }
    )+};
}
