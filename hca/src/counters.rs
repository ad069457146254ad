//! A set of counters, as each layer declares its own. Not part of the API.

/// Declares `Counters`, whose `report` gives each field's name, after `$prefix`, and its value.
#[doc(hidden)]
#[macro_export]
macro_rules! counters {
    ($prefix:literal: $($(#[$doc:meta])* $name:ident,)+) => {
        #[derive(Default, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub(crate) struct Counters {
            $($(#[$doc])* pub(crate) $name: u64,)+
        }

        impl Counters {
            pub(crate) fn report(&self, each: &mut dyn FnMut(&'static str, u64)) {
                let names = concat!($($prefix, stringify!($name), ";"),+);
                $crate::counters::report(names, zerocopy::IntoBytes::as_bytes(self), each);
            }
        }
    };
}

pub fn report(names: &'static str, values: &[u8], each: &mut dyn FnMut(&'static str, u64)) {
    for (value, name) in values.as_chunks().0.iter().zip(names.split(';')) {
        each(name, u64::from_ne_bytes(*value));
    }
}
