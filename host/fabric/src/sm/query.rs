//! A request to the SA: a record, and a mask of the components that count.

use crate::field::Value;
use crate::link::{Mtu, Rate};
use crate::mad::Mad;
use crate::mad::sa::{self, Component, Selected};

pub(super) struct Query<'m> {
    mask: u64,
    pub record: &'m [u8],
}

impl<'m> Query<'m> {
    pub fn new(mad: &'m Mad) -> Self {
        Self {
            mask: sa::COMPONENT_MASK.get(mad),
            record: &mad[sa::DATA_OFFSET..],
        }
    }

    pub fn has(&self, bit: u8) -> bool {
        self.mask >> bit & 1 != 0
    }

    /// The component, if the request gives it.
    pub fn get<T: Value>(&self, component: Component<T>) -> Option<T> {
        self.has(component.bit).then(|| component.get(self.record))
    }

    /// Whether `record` has the value of each of `components` that the request gives.
    pub fn matches(&self, components: &[Component<u128>], record: &[u8]) -> bool {
        components
            .iter()
            .all(|&each| self.get(each).is_none_or(|value| value == each.get(record)))
    }

    /// Whether `actual` meets the request's selector and value, which `decode` reads. As in
    /// OpenSM, a value without its selector asks for nothing.
    pub fn allows<T: Ord>(
        &self,
        field: Selected,
        actual: T,
        decode: impl Fn(u8) -> Option<T>,
    ) -> bool {
        let (Some(selector), Some(code)) = (self.get(field.selector), self.get(field.value)) else {
            return true;
        };
        match selector {
            Selected::GREATER => decode(code).is_some_and(|wanted| actual > wanted),
            Selected::LESS => decode(code).is_some_and(|wanted| actual < wanted),
            Selected::EXACTLY => decode(code) == Some(actual),
            _ => true,
        }
    }

    /// The largest MTU up to `limit` that the request allows.
    pub fn best_mtu(&self, field: Selected, limit: Mtu) -> Option<Mtu> {
        Mtu::ALL
            .into_iter()
            .filter(|&mtu| mtu <= limit && self.allows(field, mtu, Mtu::from_code))
            .max()
    }

    /// The highest rate up to `limit` that the request allows.
    pub fn best_rate(&self, field: Selected, limit: Rate) -> Option<Rate> {
        Rate::all()
            .filter(|&rate| rate <= limit && self.allows(field, rate, Rate::from_code))
            .max()
    }
}
